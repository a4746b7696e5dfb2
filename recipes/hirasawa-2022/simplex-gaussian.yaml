# Table V: simplex against exhaustive codes, on the artificial data.
data: {train: data/hirasawa/gaussian-4.npz}
out: runs/hirasawa-2022/simplex-gaussian
code: {assignment: given}
head: {name: mlp}
decoder: posterior
grid:
  data.train: [data/hirasawa/gaussian-4.npz, data/hirasawa/gaussian-8.npz, data/hirasawa/gaussian-12.npz]
  code.name: [hadamard, exhaustive]
