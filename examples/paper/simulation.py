"""The CORE paper's Table 1: mean squared error on its simulation, as printed and with theta = 10."""

from typing import Any

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import OptimizerConfig
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

from examples.common import make_data_config, make_mlp_config, make_trainer_config
from examples.paper.study import PRETEXT_CONFIGS
from examples.paper.tables import ResultTable, make_paper_parser

EPOCHS = 30


class Simulation:
    """Appendix B.3: 20 columns carry one signal, and 80 are noise with a standard deviation of 10."""

    def __init__(self, theta: float | None, seed: int) -> None:
        rng, self.seed = np.random.default_rng(seed), seed
        loadings, random_theta = rng.uniform(-1, 1, 20), rng.uniform(-1, 1)

        def sample_rows(row_count: int) -> pd.DataFrame:
            w = rng.normal(size=row_count)
            x = np.hstack(
                [np.outer(w, loadings) + rng.normal(0, 0.1, (row_count, 20)), rng.normal(0, 10, (row_count, 80))]
            )
            return (
                pd.DataFrame(x).add_prefix("x").assign(target=(theta or random_theta) * w + rng.normal(size=row_count))
            )

        self.unlabeled, self.unlabeled_validation, self.train, self.validation, self.test = map(
            sample_rows, (5000, 2500, 1000, 500, 20_000)
        )

    def _fit_encoder(self, method: str, embedding_dim: int, **settings: Any) -> Any:
        names = list(self.train.columns[:-1])
        if method == "columns":
            return lambda frame: frame[names[:embedding_dim]]
        if method == "pca":
            pca = PCA(embedding_dim, random_state=self.seed).fit(self.unlabeled[names])
            return lambda frame: pca.transform(frame[names])
        linear = make_mlp_config(str(embedding_dim), activation="Identity", initialization="xavier")
        model = TabularModel(
            data_config=make_data_config(self.train, normalize_continuous_features=False),
            model_config=PRETEXT_CONFIGS[method](
                encoder_config=linear, few_label_defaults=False, learning_rate=0.01, **settings
            ),
            optimizer_config=OptimizerConfig(lr_scheduler="CosineAnnealingLR", lr_scheduler_params={"T_max": EPOCHS}),
            trainer_config=make_trainer_config(
                batch_size=100, max_epochs=EPOCHS, check_val_every_n_epoch=10, early_stopping=None, seed=self.seed
            ),
            verbose=False,
        )
        model.pretrain(self.unlabeled, self.unlabeled_validation)
        return model.embed

    def run(self, **settings: Any) -> dict[str, float]:
        encode = self._fit_encoder(**settings)
        regression = LinearRegression().fit(encode(self.train), self.train["target"])
        frames = {"validation": self.validation, "test": self.test}
        return {
            name: float(np.mean((regression.predict(encode(frame)) - frame["target"]) ** 2))
            for name, frame in frames.items()
        }


def main() -> None:
    args = make_paper_parser(__doc__).parse_args()
    exact = {"method": "core", "knockoffs": "gaussian", "columns_per_row": None}
    grids = {
        "Regression on the 20 signal columns": [{"method": "columns", "embedding_dim": 20}],
        "Linear regression": [{"method": "columns", "embedding_dim": 100}],
        "PCA": [{"method": "pca", "embedding_dim": embedding_dim} for embedding_dim in (1, 5, 10)],
        "Plain auto-encoder": [
            {"method": "dae", "noise_scale": 0, "embedding_dim": embedding_dim} for embedding_dim in (1, 10)
        ],
        "Denoising auto-encoder": [
            {"method": "dae", "noise_scale": 1, "embedding_dim": embedding_dim} for embedding_dim in (1, 10)
        ],
        "Context encoder": [{"method": "context", "embedding_dim": embedding_dim} for embedding_dim in (1, 5, 10)],
        "VIME": [{"method": "vime", "embedding_dim": embedding_dim} for embedding_dim in (1, 10)],
        "CORE": [exact | {"alpha": 100, "embedding_dim": embedding_dim} for embedding_dim in (1, 5)],
    }
    for name, theta in {"simulation-theta-10": 10, "simulation-as-printed": None}.items():
        table = ResultTable(name, lambda seed, theta=theta: Simulation(theta, seed), args, lower_is_better=True)
        for label, grid in grids.items():
            table.add_row(label, *grid)
        print(table)


if __name__ == "__main__":
    main()
