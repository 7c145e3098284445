"""All that the driver can hear from its cluster."""

from paceline.search.cluster.placement import Placement
from paceline.search.worker.messages import Lost, Request, Unusable

type Event = Request | Unusable | Lost | Placement | Exception
