"""Training of blocks of columns, their calibration and evaluation, and the baselines that they are compared with."""
