"""The search for the best mapping of every step together: bounds first, and then Z3.

`strategies` is the entry point. It gives work that cannot repay a second device to one, with no search. Otherwise
`optimise` runs these stages, as far as `effort` allows:

1. `ranking` bounds each candidate in closed form. `greedy` gives a first plan, and if that does not fit, each step's
   leanest candidate gives another.
2. `coarse` solves the small problem of the cuts across nodes, which bounds each candidate with its neighbours.
3. `search` builds tables of costs for shortlists, on a sample of devices. That can only understate them.
4. `bounds` drops the candidates that cannot be in an optimum, and pairs that overflow together are forbidden. The rest
   are costed on every device, and `elimination` solves exactly among the most promising.
5. `smt` has Z3 make any choice that is left. Its work is limited by `rlimit`, in a context of its own, so its answer
   repeats. Where memory binds, it also solves `windows` around the best plan.
6. `local_search` makes moves, each of which runs stages 3 to 5 on mappings near the plan's.
7. If memory binds and the gap is still wide, the moves start again from a rough plan. Then `tightening` raises the
   bound alone.

Last, `pipelining` adds overlap. A long program gives Z3 only windows, and under a budget goes from its first plan
straight to moves, without `borrowing`. A very long one gets a single set of shortlists, and fewer moves.
"""
