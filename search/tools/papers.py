"""The papers' tables: each row's settings, and the test error that its authors report."""

from dataclasses import dataclass
from typing import Any

from paceline.models.data.source import Source


@dataclass(frozen=True)
class Claim:
    """A row of a paper's table. Several rows can be heads of one network."""

    name: str
    network: str
    error: float | None  # None where the paper gives no figure
    settings: dict[str, Any]
    head: str | None = None  # the kind of SVM, whose C is chosen on validation data


@dataclass(frozen=True)
class Paper:
    title: str
    model: str
    data: Source
    claims: tuple[Claim, ...]


def _sresnet_claims(errors: tuple[float, float, float, float], **settings: Any) -> tuple[Claim, ...]:
    settings |= {"depth": 54, "p_s": 0.8, "eta": 0.1, "momentum": 0.9, "schedule": "paper"}
    baseline = settings | {"activation": "relu", "lambda1": 0, "lambda2": 0}
    return (
        Claim("ResNet", "resnet", errors[0], baseline | {"p_s": 0}),
        Claim("S-ResNet", "sresnet", errors[1], baseline),
        Claim("Maxout + elastic net", "maxout", None, settings),
        Claim("Maxout + elastic net + SVM", "maxout", errors[2], settings, "svm"),
        Claim("Maxout + elastic net + standardised SVM", "maxout", errors[3], settings, "standardised_svm"),
    )


_USPS = _sresnet_claims((0.0334, 0.0269, 0.0234, 0.0219), p_h=0.7, lambda1=1e-5, lambda2=1e-3, epochs=100, annealed=0.2)
_MNIST = _sresnet_claims(
    (0.0076, 0.0052, 0.0040, 0.0036),
    p_h=0.8,
    lambda1=1e-6,
    lambda2=1e-4,
    epochs=550,
    annealed=270 / 550,
    filter_size=5,
    dense=128,
)
# This paper gives the sizes and keep probabilities. The rest was settled on validation data.
_DBN = (
    Claim("Back-propagation", "backprop", 0.0168, {"fine_tuning": "backprop", "eta": 0.2, "epochs": 10}),
    Claim("Dropout", "dropout", 0.0157, {"fine_tuning": "dropout", "eta": 0.2, "epochs": 20}),
    Claim("No-Prop", "noprop", 0.0959, {"fine_tuning": "noprop", "hidden2": 2000, "eta": 0.5, "epochs": 4}),
)
PAPERS = {
    "usps": Paper("Maxout S-ResNet on USPS (Oyedotun et al., table 1)", "sresnet", "usps", _USPS),
    "mnist": Paper("Maxout S-ResNet on MNIST (Oyedotun et al., table 2)", "sresnet", "mnist", _MNIST),
    "mnist-dbn": Paper("DBN-DNN on MNIST (Afzal et al., table 1)", "dbn", "mnist", _DBN),
}
