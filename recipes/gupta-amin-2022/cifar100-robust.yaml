# Supplement 7.7.2: transfer from the adversarially trained ResNet-50 of Salman et al. (2020), at an L2 epsilon of 3.
data: {train: data/cifar100/train, test: data/cifar100/test}
out: runs/gupta-amin-2022/cifar100-robust
images: {views: 150, backbone: data/resnet50_l2_eps3.ckpt}
head: {name: paper}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [100, 200]
