"""The CSV reader of the time-series example, on files as people save them."""

import pathlib
import tempfile

import numpy as np
import pandas as pd
import pytest
from absl.testing import absltest, parameterized

from examples import csv_series

DAYS = pd.date_range("2024-01-11", periods=4)
VALUES = [1200.5, -3.0, np.nan, 7.25]
CLEAN = "date,sales\n2024-01-11,1200.5\n2024-01-12,-3\n2024-01-13,\n2024-01-14,7.25\n"
AMERICAN = ['"$1,200.50"', "\u22123", "#N/A", "7.25"]


def rows(template, values=("1200.5", "-3", "", "7.25")):
    return "".join(f"{day.strftime(template)}{value}\n" for day, value in zip(DAYS, values))


@pytest.mark.filterwarnings("error")
class ReadSeriesTest(parameterized.TestCase):
    def read(self, text, saved_as="utf-8", **options):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "series.csv")
        path.write_bytes(text.encode(saved_as))
        return csv_series.read_series(path, **options)

    @parameterized.named_parameters(
        ("clean", CLEAN),
        ("no_header", rows("%Y%m%d,")),
        ("german", "sep=;\nDatum;Umsatz\n" + rows("%d.%m.%Y;", ["1.200,5 €", "-3", "-", "7,25"])),
        ("american", "day,x\n" + rows("%m/%d/%Y, ", AMERICAN)),
        ("french", "jour;x\n" + rows("%d-%b-%Y;", ["1\u202f200,5", "-3", "", "7,25"])),
        ("exponents", rows("%Y-%m-%d,", ["12005e-01", "-30e-01", "NA", "725e-02"])),
        ("excel", "\ufeff" + CLEAN.replace("\n", ",\r\n") + ",,\r\n\r\n"),
        ("empty_cells_beyond_the_header", "date,x\n" + rows("%Y-%m-%d,").replace("\n", ",,\n")),
        ("wide_digits", rows("%Y-%m-%d,", ["1200.5", "-\uff13", "na ", "7.25"])),
        ("blank_rows", "\n" + CLEAN.replace("\n", "\n\n")),
        ("month_names", "day\tx\n" + rows("%b %d, %Y\t")),
        (
            "newest_first_with_an_absent_row",
            "x,t\n7.25,2024-01-14\n-3,2024-01-12\n1200.5,2024-01-11",
        ),
        ("unnamed_dates", CLEAN.removeprefix("date")),
        ("line_break_in_every_row", 'date,"a\nnote",x\n' + rows('%Y-%m-%d,"a,\nb,c",')),
        ("line_breaks_and_semicolons", rows('%Y-%m-%d;"a\nb\nc\nd";')),
        ("spaces_after_quotes", '"date" ,"x" \n' + rows('"%Y-%m-%d" ,')),
        ("quotes_in_a_note", "date\tnote\tx\n" + rows('%Y-%m-%d\t"big" day\t')),
    )
    def test_same_series(self, text):
        series = self.read(text)
        np.testing.assert_array_equal(series, VALUES)
        self.assertEqual(list(series.index), list(DAYS))

    @parameterized.named_parameters(
        (
            "title_and_total",
            "Sales\nOn,2024-02-01\n\n" + CLEAN + ",\nTotal,1\n",
            "skip_rows",
            "1,2,10",
        ),
        ("padded_title", "Sales,\n" + CLEAN, "skip_rows", "1"),
        ("total", CLEAN + "Total,1204.75\n", "skip_rows", "6"),
        ("units", CLEAN.replace("sales\n", "sales\n(UTC),(kg)\n"), "skip_rows", "2"),
        ("unnamed_dates", "Sales\n" + CLEAN.removeprefix("date"), "skip_rows", "1"),
        ("quotes_in_the_title", '"Acme" sales\n' + CLEAN, "skip_rows", "1"),
        ("open_quote_in_the_footer", CLEAN + '"Source: shop\n\n', "skip_rows", "6"),
        ("short_years", "day,x\n" + rows("%m/%d/%y, ", AMERICAN), "date_format", "%m/%d/%y"),
        ("year_first", "day,x\n" + rows("%y/%m/%d,"), "date_format", "%y/%m/%d"),
        ("time_of_day", "day,x\n" + rows("%d.%m.%Y %H:%M,"), "date_format", "%d.%m.%Y %H:%M"),
        ("row_numbers", ",date,x\n" + rows("%d,%Y-%m-%dT00:00Z,"), "value_column", "x"),
        ("two_series", "date,y,x\n" + rows("%Y-%m-%d,%d,"), "value_column", "x"),
    )
    def test_same_series_with_the_flag_that_is_named(self, text, flag, value):
        with self.assertRaisesRegex(ValueError, f"--{flag}"):
            self.read(text)
        series = self.read(text, **{flag: value})
        np.testing.assert_array_equal(series, VALUES)
        self.assertEqual(list(series.index), list(DAYS))

    @parameterized.parameters(
        ("cp850", "Größe über"),
        ("cp1250", "sprzedaż Łódź ťŤ"),
        ("cp1251", "Продажи"),
        ("shift_jis", "売上、合計"),
    )
    def test_code_pages(self, encoding, name):
        text = CLEAN.replace("sales", name)
        with self.assertRaisesRegex(ValueError, "--encoding"):
            self.read(text, encoding)
        series = self.read(text, encoding, encoding=encoding)
        np.testing.assert_array_equal(series, VALUES)
        self.assertEqual(series.name, name)

    def test_excel_unicode_text(self):
        series = self.read(CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16")
        np.testing.assert_array_equal(series.rename(None), VALUES)
        self.assertEqual(series.name, "sales")

    @parameterized.parameters(
        ("2023-12", "2024-01", "2024-03"),
        ("2023-12-31", "2024-01-31", "2024-03-31"),
        ("Dec 2023", "Jan 2024", "Mar 2024"),
        ("202312", "202401", "202403"),
        ("2023 Q4", "2024 Q1", "2024 Q3"),
        ("1999", "2000", "2002"),
        ("1999.042", "1999.125", "1999.292"),
        ("2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00", "2024-03-31T05:00+02:00"),
    )
    def test_an_absent_step_is_missing(self, *times):
        series = self.read("time,x\n" + "".join(f"{t},{x}\n" for t, x in zip(times, [5, 1, 9])))
        np.testing.assert_array_equal(series, [5, 1, np.nan, 9])

    def test_months_with_short_years(self):
        text = "time,x\nDec-23,5\nJan-24,1\nMar-24,9\n"
        with self.assertRaisesRegex(ValueError, "--date_format"):
            self.read(text)
        np.testing.assert_array_equal(self.read(text, date_format="%b-%y"), [5, 1, np.nan, 9])

    def test_several_columns_without_dates(self):
        text = "id,Jahr,x\n1,2003,9\n2,2001,1\n3,2000,5\n"
        with self.assertRaisesRegex(ValueError, "--time_column"):
            self.read(text, value_column="x")
        for time, values in ("Jahr", [5, 1, np.nan, 9]), ("none", [9, 1, 5]):
            series = self.read(text, time_column=time, value_column="x")
            np.testing.assert_array_equal(series, values)

    def test_years_after_the_values(self):
        series = self.read("level,year\n5,2000\n1,2001\n9,2002\n")
        self.assertEqual(series.to_dict(), {2000: 5, 2001: 1, 2002: 9})

    def test_values_alone(self):
        np.testing.assert_array_equal(self.read("x\n1200.5\n-3\n\n7.25\n"), VALUES)

    def test_one_row(self):
        self.assertEqual(self.read("date,x\n2024-01-11,5\n").to_dict(), {DAYS[0]: 5})

    def test_options(self):
        text = "made;sold;a;b\n" + "".join(f"1/1/2020;01/0{i}/2024;0;{i}.000\n" for i in (1, 2, 3))
        options = {"date_format": "%d/%m/%Y", "decimal": ","}
        series = self.read(text, time_column="sold", value_column="b", **options)
        self.assertEqual(series.to_dict(), {pd.Timestamp(2024, i, 1): 1000 * i for i in (1, 2, 3)})

    @parameterized.parameters(
        ("t,x\n01/01/2024,1\n01/02/2024,2\n01/03/2024,3", "Row 3.*ambiguous.*--date_format"),
        ("t,x\n01.01.2024,1\n01.02.2024,2\n01.03.2024,3", "Row 3.*ambiguous.*--date_format"),
        ("t;x\n1;1.200\n2;1.300\n3;900", "Row 2: '1.200' is ambiguous.*--decimal"),
        ('t,x\n1,"1,200"\n2,"1,300"\n3,900', "Row 2: '1,200' is ambiguous.*--decimal"),
        (CLEAN.replace("1200.5", "1,200.5"), "Row 2.*more fields"),
        ("t;x\n1;1,200.500\n2;1,5\n3;9,25", "cannot be read.*--decimal"),
        ("x\n1,5\n2,25\n3,5\n", "Row 2.*more fields.*--decimal"),
        (CLEAN.replace("1200.5", "about 5"), "Row 2: 'about 5' cannot be read"),
        (CLEAN.replace("1200.5", "12 5"), "Row 2: '12 5' cannot be read"),
        (CLEAN.replace("-3", "inf"), "Row 3: 'inf' cannot be read"),
        (CLEAN.replace("01-14", "13-45"), "Row 5: '2024-13-45' cannot be read.*--date_format"),
        (CLEAN.replace("2024-01-12", ""), "Row 3: '' cannot be read"),
        (CLEAN.replace("01-12", "01-11"), "Row 3.*repeats a time"),
        (CLEAN.replace("2024-01-14", "2042-01-14"), "Row 5.*even spacing"),
        (CLEAN.replace("01-14", "01-14 12:00"), "Row 5.*even spacing"),
        ("date,sales\n", "Choose --value_column"),
        (CLEAN.replace("-3", '"-3'), "Row 3: '2024-01-12,\"-3' has an open quote"),
        ('t,x,note\n1,5,\n2,6,\n3,8,"a\n4,9,\n5,7,"b\n6,1,\n', "Row 4.*open quote"),
        (CLEAN.replace("sales", '"sales\n(kg)"').replace("-3", "x3"), "Row 3: 'x3' cannot be"),
    )
    def test_refusals(self, text, message):
        with self.assertRaisesRegex(ValueError, message):
            self.read(text)

    def test_one_column_with_decimal_commas(self):
        self.assertEqual(list(self.read("x\n1,5\n2,25\n3\n", decimal=",")), [1.5, 2.25, 3])

    def test_unknown_column(self):
        with self.assertRaisesRegex(ValueError, "--value_column.*'date', 'sales'"):
            self.read(CLEAN, value_column="price")


if __name__ == "__main__":
    absltest.main()
