"""Learn digits from 50 labels and 1,250 unlabeled rows, and compare with logistic regression and label spreading."""

import argparse
import tempfile

import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.semi_supervised import LabelSpreading

from pt_core_plugin import COREConfig, PretextConfig, SelfSupervisedEncoder, SemiSupervisedClassifier, VIMEConfig

LABEL_COUNT = 50
MAX_EPOCHS = 60


def pretrain_model(config: PretextConfig, X: pd.DataFrame, checkpoint_directory: str) -> TabularModel:
    model = TabularModel(
        # Fifty labels are too few for a validation split.
        data_config=DataConfig(target=["target"], continuous_cols=list(X), validation_split=0),
        model_config=config,
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(
            batch_size=128,
            max_epochs=MAX_EPOCHS,
            early_stopping=None,
            checkpoints_path=checkpoint_directory,
            devices=1,
            trainer_kwargs={"enable_model_summary": False},
        ),
        verbose=False,
        suppress_lightning_logger=True,
    )
    model.pretrain(X)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--label-sets", type=int, default=1, help="the number of random label sets to average over")
    label_set_count = parser.parse_args().label_sets
    digits = load_digits(as_frame=True)
    X, X_test, y, y_test = train_test_split(
        digits.data, digits.target, test_size=500, stratify=digits.target, random_state=0
    )

    accuracies = []
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        print("Pretraining")
        pretrained = {
            "CORE": pretrain_model(COREConfig(), X, checkpoint_directory),
            "VIME": pretrain_model(VIMEConfig(), X, checkpoint_directory),
        }
        encoder = SelfSupervisedEncoder(random_state=0).fit(X).model_
        for seed in range(label_set_count):
            print(f"Training on label set {seed + 1}")
            is_labeled = X.index.isin(
                train_test_split(X.index, train_size=LABEL_COUNT, stratify=y, random_state=seed)[0]
            )
            models = {
                "logistic regression": LogisticRegression(max_iter=1000).fit(X[is_labeled], y[is_labeled]),
                "label spreading": LabelSpreading("knn", alpha=0.8, max_iter=200).fit(X, y.where(is_labeled, -1)),
                "SemiSupervisedClassifier": SemiSupervisedClassifier(pretraining=encoder, random_state=0).fit(
                    X, y.where(is_labeled)
                ),
            }
            predictions = {name: model.predict(X_test) for name, model in models.items()}
            for name, model in pretrained.items():
                finetuned = model.create_finetune_model("classification", train=X[is_labeled].assign(target=y))
                finetuned.finetune()
                predictions[f"{name}, fine-tuned"] = finetuned.predict(X_test)["target_prediction"]
            accuracies.append({name: (predicted == y_test).mean() for name, predicted in predictions.items()})
    print(f"\nTest accuracy with {LABEL_COUNT} labels\n{pd.DataFrame(accuracies).mean().round(3).to_string()}")


if __name__ == "__main__":
    main()
