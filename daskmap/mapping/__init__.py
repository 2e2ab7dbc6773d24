"""Decides how to cut each Op across nodes, devices and rounds. Start at `mapper`.

`space` lists each step's candidate mappings, `cost` predicts their time and memory, and `solve` chooses among them.
"""
