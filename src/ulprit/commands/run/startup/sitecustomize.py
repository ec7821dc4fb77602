"""Python runs this at start-up in the checked program and in every Python process that it starts.

`ulprit run` puts this folder first on PYTHONPATH. It takes the place of any other sitecustomize
module, so it steps aside and loads that one too.
"""

import importlib.util
import sys
from pathlib import Path

sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
_this = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize") is not None:
    importlib.import_module("sitecustomize")
sys.modules.setdefault("sitecustomize", _this)

# The program may start some other Python, which has no ulprit.
if importlib.util.find_spec("ulprit") is not None:
    importlib.import_module("ulprit.commands.run.inside").prepare()
