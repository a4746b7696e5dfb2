# Table V: simplex against exhaustive codes, on EMNIST.
data: {train: data/hirasawa/emnist-4.npz}
out: runs/hirasawa-2022/simplex-emnist
code: {assignment: given}
head: {name: mlp}
decoder: posterior
grid:
  data.train: [data/hirasawa/emnist-4.npz, data/hirasawa/emnist-8.npz, data/hirasawa/emnist-12.npz]
  code.name: [hadamard, exhaustive]
