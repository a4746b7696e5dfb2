# Figure 3: shortened exhaustive codes for 4 classes. For Figure 4, pass data/hirasawa/emnist-4.npz and another --out.
data: {train: data/hirasawa/gaussian-4.npz}
out: runs/hirasawa-2022/tradeoff-4
code: {name: exhaustive, assignment: given}
head: {name: mlp}
decoder: posterior
grid:
  code.columns: [2, 3, 4, 5, 7]
