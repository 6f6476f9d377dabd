"""Each model at a size that costs nothing."""

from workloads import Workload

TINY = {
    "mlp": Workload("mlp", 3, {"widths": (5, 6, 7, 4)}),
    "cnn": Workload("cnn", 2, {"side": 10, "channels": (1, 2, 3), "classes": 4}),
    "lstm": Workload("lstm", 2, {"steps": 3, "inputs": 4, "hidden": 5, "classes": 3}),
    "transformer": Workload(
        "transformer",
        2,
        {"blocks": 1, "width": 6, "heads": 2, "hidden": 7, "length": 4, "vocabulary": 5},
    ),
    "pinn": Workload("pinn", 5, {"widths": (2, 4, 3, 1)}),
    "ode": Workload("ode", 3, {"widths": (2, 4, 2), "steps": 2}),
}
