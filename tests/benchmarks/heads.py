"""What the heads cost: against the training that they follow, and the SVM solver against scikit-learn's."""

import argparse
import time

import torch
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

from paceline.models.data.loading import load
from paceline.models.sresnet import SVM_C, SResNetModel, SResNetParams
from paceline.models.training import heads, svm
from paceline.models.training.cohort import Cohort, Member
from paceline.models.training.subsets import DeviceData


def seconds(work):
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="usps")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--members", type=int, default=1)
    args = parser.parse_args()

    model, params = SResNetModel(), SResNetParams(depth=args.depth, epochs=args.epochs)
    data = DeviceData(load(args.data)[0], model.scaling, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    cohort = Cohort(model, Member(params, 0), data, args.members)
    slots, names = [cohort.add(Member(params, seed)) for seed in range(args.members)], model.heads(params)
    training = seconds(lambda: [cohort.train_epoch() for _ in range(args.epochs)])
    scoring = seconds(lambda: heads.score_heads(cohort, slots, names))
    print(f"training {training:.2f} s, all {len(names)} heads {scoring:.2f} s: {scoring / (training + scoring):.1%}")

    rows = cohort.subset(0).train.expand(args.members, -1)
    features, labels = cohort.evaluate(cohort.engine.features, rows), data.y[rows]
    ours = seconds(lambda: [svm.fit(features, labels, data.schema.outputs, SVM_C, way) for way in (False, True)])
    x, y = features[0].double().cpu().numpy(), labels[0].cpu().numpy()
    theirs = seconds(lambda: [LinearSVC(C=cost).fit(rows, y) for rows in (x, scale(x)) for cost in SVM_C])
    ours /= args.members
    print(f"a member's SVMs on {x.shape}: {ours:.2f} s, LinearSVC {theirs:.2f} s, {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
