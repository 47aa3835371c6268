"""Pretrain CORE and VIME with their defaults on about 50,000 HIGGS rows, and fine-tune on 5,000 labels."""

from examples import datasets
from examples.benchmarks.peers import EpochTimer
from examples.common import build_model, make_data_config, make_parser, make_trainer_config
from pt_core_plugin import COREConfig, SemiSupervisedConfig, VIMEConfig


def main() -> None:
    frame = datasets.load_table("higgs", make_parser(__doc__).parse_args().data).sample(frac=1, random_state=0)
    test, labeled, unlabeled = frame.iloc[:7000], frame.iloc[7000:12_000], frame.iloc[12_000:].drop(columns="target")
    data, trainer_settings = (
        make_data_config(frame),
        {"batch_size": 128, "max_epochs": 50, "early_stopping_patience": 5},
    )

    supervised = build_model(SemiSupervisedConfig("classification", consistency=None), data, **trainer_settings)
    supervised.fit(labeled)
    print(f"from scratch: accuracy {supervised.evaluate(test, verbose=False)[0]['test_accuracy']:.4f}", flush=True)
    for config in (COREConfig(), VIMEConfig()):
        model, timer = build_model(config, data, batch_size=500, max_epochs=20, early_stopping=None), EpochTimer()
        model.pretrain(unlabeled, callbacks=[timer])
        finetuned = model.create_finetune_model(
            "classification", train=labeled, trainer_config=make_trainer_config(**trainer_settings)
        )
        finetuned.finetune()
        accuracy, throughput = (
            finetuned.evaluate(test, verbose=False)[0]["test_accuracy"],
            timer.compute_throughput(len(model.datamodule.table)),
        )
        print(
            f"{type(config).__name__}: accuracy {accuracy:.4f}, pretraining at {throughput:,.0f} rows per second",
            flush=True,
        )


if __name__ == "__main__":
    main()
