"""--bit-exact: every layout gives the same bits. Two rules see to that.

1. The same pieces of work run everywhere. A piece is one sample on one of N tensor slices, and a
   slice is what a rank computes at tensor-parallel size N with sequence parallelism. At a smaller
   size a rank runs several slices, each with modules of its own (`slices.py`), which take turns
   between collectives (`lockstep.py`). Their partial results are added in one order
   (`transport.py`).
2. All other sums are exact, and so have no order. A piece's gradient is rounded to a fixed grid
   and added as int64 (`engine.py`), the norm and the fingerprint come from those integers
   (`totals.py`), and losses are added in limbs (`sums.py`).
"""
