"""The registry of head types. A head is the binary classifier that learns one column of a codebook."""

HEADS = {
    "mlp": "tasks.heads.stacked.definitions:MlpConfig",
    "linear": "tasks.heads.stacked.definitions:LinearConfig",
    "ridge": "tasks.heads.closed_form.definitions:RidgeConfig",
    "trees": "tasks.heads.trees.definitions:TreesConfig",
    "kernel": "tasks.heads.closed_form.definitions:KernelConfig",
    "paper": "tasks.heads.stacked.definitions:PaperConfig",
    "cnn": "tasks.heads.networks:CnnConfig",
    "resnet18": "tasks.heads.networks:Resnet18Config",
    "network": "tasks.heads.networks:CustomNetworkConfig",
    "svm": "tasks.heads.sparse.definitions:SvmConfig",
    "arow": "tasks.heads.sparse.definitions:ArowConfig",
    "perceptron": "tasks.heads.sparse.definitions:PerceptronConfig",
    "estimator": "tasks.heads.estimator:EstimatorConfig",
}
AUTO_HEAD = "auto"  # selects the best of AUTO_CANDIDATES on validation rows
AUTO_CANDIDATES = ("ridge", "mlp", "trees")
DEFAULT_DENSE_HEAD = "mlp"  # used without validation rows, or when the user sets one of its own settings
DEFAULT_SPARSE_HEAD = "svm"
DEFAULT_TRELLIS_HEAD = "arow"
AUDIT_HEAD = "kernel"  # has the fastest leave-one-out margins on small datasets
ESTIMATOR_HEAD = "estimator"  # selected by passing a scikit-learn classifier as the head
CUSTOM_NETWORK_HEAD = "network"  # selected by passing a torch module class as the head
