"""A stored model's answers for a file that a request brings."""

import tempfile
import threading
from pathlib import Path

from fastapi import UploadFile

from paceline.api.cells import csv_lines
from paceline.api.http.uploads import on_disk
from paceline.search.storage.file_store import Store

_PREDICTING = threading.Lock()  # one file at a time, since each may take much of the memory and every core


def predictions_csv(model: Store, labels: list[str], file: UploadFile, proba: bool) -> bytes:
    """`labels` are the training table's label columns, which head the answers."""
    from paceline.models.predictor import Predictor

    with _PREDICTING, tempfile.TemporaryDirectory() as folder, on_disk(file.filename or "", file.file.read()) as rows:
        model.download(Path(folder))
        predictor = Predictor.load(Path(folder))
        answers, schema = predictor.predict(rows), predictor.schema
        shares = predictor.predict_proba(rows).round(6).tolist() if proba else [[]] * len(answers)
    answers = answers.reshape(len(answers), -1)
    if schema.regression:
        answers = answers.astype(str).astype(float)  # float32's shortest digits
    width = answers.shape[1]
    unnamed = ["prediction"] if width == 1 else [f"prediction {number + 1}" for number in range(width)]
    header = list(schema.classes) if schema.multilabel else labels if schema.columns and labels else unnamed
    header = [*header, *(f"P({label})" for label in schema.classes if proba)]
    return csv_lines([header, *(own + more for own, more in zip(answers.tolist(), shares, strict=True))])
