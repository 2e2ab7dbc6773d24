"""How to cut each Op across nodes, devices and rounds: candidates, costs, bounds and the solver."""
