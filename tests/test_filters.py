"""Filters on columns as spreadsheets write them."""

import datetime
from pathlib import Path

import pytest
from babel.numbers import format_currency, format_decimal
from hypothesis import given
from hypothesis import strategies as st

import diptych
from diptych import InputError
from diptych.data.tables.table import Number
from diptych.indexing.cells import seconds_of, type_cells
from tests.pictures import noise, write_table
from tests.runs import EXACT

COLUMNS = {
    "price": ["9,50", "1250,75", "３", "15,00"],
    "cost": ["$1,250.75", "$8", "on request", "($3.50)"],
    "date": ["01.06.2023", "31.03.2018", "15.12.2022", "20.01.2021"],
    "shipped": ["6/1/2023 3:05 PM", "3/31/2018", "N/A", "1/2/2021"],
    "in_stock": ["TRUE", "FALSE", "TRUE", "TRUE"],
    "colour": ["light blue", "red", "blue", "red, or pink"],
    "weight": ["1,250", "2,500", "", "7"],
    "seen": ["01/02/2020", "03/04/2020", "", ""],
    "paid": ["$5", "5 €", "", ""],
}


@pytest.fixture(scope="module")
def shop(trained, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("shop"), diptych.load(trained["model"], **EXACT)
    for number in range(4):
        noise(number).save(folder / f"{number}.png")
    rows = zip((f"{number}.png" for number in range(4)), *COLUMNS.values(), strict=True)
    diptych.index(model, write_table(folder / "shop.csv", rows, ("image", *COLUMNS)), out=folder / "index")
    return diptych.Searcher(folder / "index", model)


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        *((one, [0, 2]) for one in ("price<10", "price<=9,50", "price <= 9.5", "price in (3, 9.5)")),
        *((one, [3]) for one in ("price>10 price<20", "price>10 and price<20", "price>10, price<20", "price=15")),
        ("price>1.250,00", [1]),
        ("price<5 or price>1000", [1, 2]),
        ("price<5 OR price>10 AND in_stock=true", [2, 3]),
        (["price<5 or price>10", "colour!=blue"], [1, 3]),
        ("cost>$1,000.00", [0]),
        ("cost<0", [3]),
        ("cost='on request'", [2]),
        *((one, [0, 2, 3]) for one in ("date>=2021-01-01", "date>2020", "date>=20.01.2021", "in_stock=true")),
        ("date=2022-12", [2]),
        ("date<=15 Dec 2022", [1, 2, 3]),
        ("shipped=2023-06-01", [0]),
        ("shipped>2023-06-01 15:00", [0]),
        ("shipped<2/1/2021", [1, 3]),
        *((one, [1]) for one in ("in_stock=no", "in_stock!=TRUE", "in_stock=0")),
        ("colour in (blue, 'red, or pink')", [2, 3]),
        ("colour NOT IN [light blue, red]", [2, 3]),
        ("colour=light blue or colour=red", [0, 1]),
        ("colour='blue price<10'", []),
        ("weight=1,250", [0]),
        ("seen~2020", [0, 1]),
        (f"price in ({', '.join(map(str, range(1000)))})", [2, 3]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_cells_compare_as_what_they_are(shop, where, expected):
    assert sorted(int(Path(hit["image"]).stem) for hit in shop.search("a", where=where)) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("weight<2", "numbers of the column 'weight' are ambiguous"),
        ("seen=2020-02", "dates of the column 'seen' are ambiguous"),
        ("paid<9", r"mixes \$ with €"),
        ("price<1.250", "'1.250' is ambiguous"),
        ("price>1,000", "'1,000' is ambiguous"),
        ("colour=red sise=10", "no column 'sise'"),
        ("colour=red or blue", "several values"),
        ("colour=red,blue", "several values"),
        ("price=cheap", "holds numbers, and 'cheap' is none"),
        ("cost<5 €", r"holds numbers in \$"),
        ("date>31.02.2020", "holds dates"),
        ("in_stock>false", "> makes no sense"),
        ("in_stock=maybe", "holds true and false"),
        ("colour<red", "holds text"),
    ],
)
def test_what_is_ambiguous_or_makes_no_sense_is_an_error(shop, where, message):
    with pytest.raises(InputError, match=message):
        shop.search("a", where=where)


@given(
    cents=st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=6),
    locale=st.sampled_from(["en_US", "de_DE", "fr_FR", "de_CH", "en_IN", "pl_PL", "pt_BR"]),
    currency=st.sampled_from(["EUR", "USD", None]),
)
def test_an_amount_in_any_locale_comes_back(cents, locale, currency):
    amounts = [one / 100 for one in cents]
    cells = [
        format_currency(one, currency, locale=locale) if currency else format_decimal(one, "#,##0.00", locale)
        for one in amounts
    ]
    assert [one.value for one in type_cells(cells)] == pytest.approx(amounts), cells


@given(
    days=st.lists(st.dates(datetime.date(1950, 1, 1), datetime.date(2029, 1, 1)), min_size=1, max_size=4),
    form=st.sampled_from(
        ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%Y/%m/%d", "%b %d, %Y", "%d %B %Y", "%Y:%m:%d 00:00:00"]
    ),
)
def test_a_date_is_right_or_ambiguous(days, form):
    typed = type_cells([day.strftime(form) for day in days])
    for day, one in zip(days, typed, strict=True):
        is_open = form in ("%d/%m/%Y", "%m/%d/%y") and all(other.day <= 12 for other in days) and day.day != day.month
        assert one.value == (None if is_open else seconds_of(datetime.datetime(day.year, day.month, day.day)))


def test_a_files_own_numbers_and_earlier_rows_settle_a_point():
    assert type_cells(["1.250"])[0].value is None
    assert [type_cells([cell])[0].value for cell in (Number("1.250"), 1.25)] == [1.25, 1.25]
    assert type_cells(["1.250"], [one.form for one in type_cells(["9,50"])])[0].value == 1250
