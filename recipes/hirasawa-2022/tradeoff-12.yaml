# Figure 3: shortened exhaustive codes for 12 classes. For Figure 4, pass data/hirasawa/emnist-12.npz and another --out.
data: {train: data/hirasawa/gaussian-12.npz}
out: runs/hirasawa-2022/tradeoff-12
code: {name: exhaustive, assignment: given}
head: {name: mlp}
decoder: posterior
grid:
  code.columns: [4, 5, 7, 11, 22, 44, 2047]
