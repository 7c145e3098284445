import pandas as pd
import pyarrow as pa
import pytest

from paceline.models.data.readers import dates
from paceline.models.errors import InputError

TIMES = pd.Series(pd.date_range("2019-05-01", periods=300, freq="77h", tz="UTC"))
DAYS = "%b-%-d-%Y", "%d-%b-%y", "%d%b%Y", "%a, %d %b %Y", "%A, %B %-d, %Y", "%Y-%b-%d", "%b %-d, %y", "%Y.%m.%d"
HOURS = "%Y%m%dT%H%M%S", "%-m/%-d/%Y %-I:%M %p", "%-m/%-d/%y %-H:%M", "%d.%m.%y %H:%M:%S.%f", "%d/%b/%Y %H:%M:%S %z"
HOURS += "%a %b %d %H:%M:%S %Y", "%Y-%m-%d %H:%M:%S UTC", "%Y/%m/%d %I:%M%p", "%Y-%m-%dT%H:%M:%S%:z"
HOURS += ("%Y-%m-%d %H:%M:%S %z UTC",)
MONTHS = "%Y-%m", "%B %Y", "%m/%Y"


def find(cells):
    return dates.find(pa.array([cell and cell.lower() for cell in cells], pa.string()), "here")


@pytest.mark.parametrize("spelling", [*DAYS, *HOURS, *MONTHS])
def test_dates_as_people_spell_them(spelling):
    times = TIMES if spelling in HOURS else TIMES.dt.floor("D")
    times -= pd.to_timedelta((times.dt.day - 1) * (spelling in MONTHS), "D")
    _, days = find([None, *(time.to_pydatetime().strftime(spelling) for time in times)])
    assert [*days[1:]] == pytest.approx([time.timestamp() / 86_400 for time in times], abs=1e-9)


@pytest.mark.parametrize(
    "cells",
    [
        ["may", "june"],
        ["10-14", "15-19"],
        ["2018-19", "2019-20"],
        ["1.2.3", "1.10.4"],
        ["10.1.12.20", "10.1.11.21"],
        ["555-10-2000", "123-11-1999"],
        ["1/2/2020 9:00-10:30", "1/13/2020 9:00-11:30"],
        ["12 may street 2020", "3 june road 2021"],
        ["1/2/2020", "50% ١٢"],
    ],
)
def test_other_text_is_no_date(cells):
    assert find(cells) is None


def test_day_and_month_that_cannot_be_told_apart_are_refused():
    with pytest.raises(InputError, match="cannot tell the day from the month"):
        find(["1/2/20 3:04 pm", "3/4/20 5:06 am"])
