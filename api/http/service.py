"""The parts that the routes share."""

import threading
from typing import Annotated

from fastapi import Depends, Path, Request

from paceline.api.http.snapshots import Snapshots
from paceline.api.jobs.dispatch import Dispatcher
from paceline.api.jobs.ray_jobs import RayJobs
from paceline.search.studies import Studies


class Service:
    def __init__(
        self,
        studies: Studies,
        jobs: RayJobs,
        mlflow_url: str | None,
        *,
        sees_data_folder: bool,
        trains_here: bool = False,
    ) -> None:
        """`mlflow_url` is where a browser finds the MLflow UI. A service on its own node may lack the data folder."""
        self.studies, self.mlflow_url, self.sees_data_folder = studies, mlflow_url, sees_data_folder
        self.trains_here = trains_here
        self.dispatcher = Dispatcher(studies, jobs)
        self.snapshots = Snapshots(studies, mlflow_url)
        self.closing = threading.Event()


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
Name = Annotated[str, Path(description="The study's name", examples=["first"])]
