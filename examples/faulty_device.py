"""A simulated accelerator named "sim" with two planted faults. It loads on import, like a vendor's plug-in."""

from ulprit import simulator
from ulprit.simulator import faults

simulator.plant(
    {
        "scatter.src": faults.now_and_then(faults.scatter_into_shared_input(), rate=0.2),
        "mm": faults.product_losing_a_term(),
    }
)
