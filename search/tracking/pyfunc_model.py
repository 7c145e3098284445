"""The winner of a paceline study, as MLflow loads it. This file is copied into every logged model."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


class Winner(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        # Last on the path: the copy holds only paceline.models, and must not hide a whole installation.
        sys.path.append(context.artifacts["library"])
        from paceline.models.predictor import Predictor

        self._predictor = Predictor.load(Path(context.artifacts["winner"]))

    def predict(
        self, context: PythonModelContext, model_input: np.ndarray, params: dict[str, Any] | None = None
    ) -> Any:
        """Takes a data frame as well. MLflow warns of a type hint that names both."""
        if (params or {}).get("proba"):
            return self._predictor.predict_proba(model_input)
        return self._predictor.predict(model_input)


set_model(Winner())
