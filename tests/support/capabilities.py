"""The compute capabilities of some well-known cards."""

P40, V100, T4, A100, RTX_5090, K80 = (6, 1), (7, 0), (7, 5), (8, 0), (12, 0), (3, 7)
