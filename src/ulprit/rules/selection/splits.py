"""Where sorting can be cut into independent parts."""

from __future__ import annotations

from ulprit.rules.splits import along, splits

splits("sort.default")(along(1))
splits("sort.stable")(along("dim"))
splits("topk")(along(2))
