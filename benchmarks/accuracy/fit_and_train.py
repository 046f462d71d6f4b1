"""Keras's `fit` with the recipe's settings against `train`, on the test split of a dataset.

python -m benchmarks.accuracy.fit_and_train DATASET WORK [--seeds 3]
"""

import argparse
from pathlib import Path

import pandas as pd

import mtlcc_keras
from mtlcc_keras.models.settings import NetworkSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    dataset, rows = arguments.dataset, []
    for seed in range(arguments.seeds):
        model = mtlcc_keras.build_model(None, dataset, seed=seed)
        assert isinstance(model.recipe.settings, NetworkSettings)
        model.compile()
        model.fit(mtlcc_keras.load_dataset(dataset, model=model), epochs=model.recipe.settings.epochs, verbose=0)
        runs = {
            "fit": mtlcc_keras.save_run(model, dataset, arguments.work / f"fit-seed{seed}", overwrite=True),
            "train": mtlcc_keras.train(dataset, arguments.work / f"train-seed{seed}", seed=seed),
        }
        rows.append({name: mtlcc_keras.score(run, dataset).kappa for name, run in runs.items()})
        print(f"seed {seed}", rows[-1], flush=True)
    print("mean kappa:", pd.DataFrame(rows).mean().round(3).to_dict())


if __name__ == "__main__":
    main()
