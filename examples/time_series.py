"""Fits a trend and a season to a time series in a CSV file, and plots the fit and a forecast.

python -m examples.time_series
python -m examples.time_series --csv sales.csv --value_column units --period 7

The default series is the weekly CO2 record of Mauna Loa (Keeling and Whorf 2004, public domain),
which statsmodels ships.

The file's first row names the columns, or else they are numbered from 0. Empty cells and absent
rows count as missing. Leave out titles, units and totals by their row numbers: --skip_rows 1,2,40.
"""

import importlib.resources
import pathlib
import re

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp
from absl import app, flags
from matplotlib.figure import Figure

import tf_memsave as ms
from examples import csv_series

CSV = flags.DEFINE_string("csv", None, "A file with a column of times and one of values.")
TIME_COLUMN = flags.DEFINE_string(
    "time_column", None, "Its name, or none to count the rows; by default, the first dates."
)
VALUE_COLUMN = flags.DEFINE_string("value_column", None, "Its name, if several hold numbers.")
DATE_FORMAT = flags.DEFINE_string("date_format", None, "Such as %d/%m/%y, if that is not clear.")
DECIMAL = flags.DEFINE_enum("decimal", None, [".", ","], "The decimal mark, if that is ambiguous.")
ENCODING = flags.DEFINE_string("encoding", None, "The file's encoding, if it is not Unicode.")
SKIP_ROWS = flags.DEFINE_string("skip_rows", None, "Rows that hold no data, such as 1,2,40.")
flags.register_validator(
    SKIP_ROWS, lambda rows: re.fullmatch(r"[\d, ]*", rows or ""), "List each row, as in 1,2,40."
)
PERIOD = flags.DEFINE_float(
    "period", None, "Steps in a season, or 0 for none; by default, from the dates.", lower_bound=0
)
HARMONICS = flags.DEFINE_integer("harmonics", 3, "Sine waves in the season.", lower_bound=1)
FORECAST = flags.DEFINE_integer(
    "forecast", None, "Steps to forecast; by default, a tenth of the series.", lower_bound=0
)
ITERATIONS = flags.DEFINE_integer("iterations", 30, "The most L-BFGS iterations.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", "time_series.png", "The image to write.")


def natural_period(times):
    """The steps in a day, a week or a year: the shortest that spans several."""
    if not isinstance(times, pd.DatetimeIndex):
        return 0
    step = (times[-1] - times[0]) / (len(times) - 1)
    for days in 1, 7, 365.25:
        steps = pd.Timedelta(days=days) / step
        if steps > 1.9:
            steps = round(steps) if abs(steps - round(steps)) < 0.1 else steps
            return steps if len(times) >= 2 * steps else 0
    return 0


def build_model(values, period, harmonics):
    observed = tfp.sts.MaskedTimeSeries(values[:, None], np.isnan(values))
    components = [tfp.sts.LocalLinearTrend(observed_time_series=observed, name="trend")]
    if waves := [float(wave) for wave in range(1, min(harmonics, int(period / 2)) + 1)]:
        season = tfp.sts.SmoothSeasonal(period, waves, observed_time_series=observed, name="season")
        components.append(season)
    return tfp.sts.Sum(components, observed_time_series=observed)


def fit(model, values, iterations):
    """The most probable scales of the model's noises, and whether the search converged."""

    def log_likelihood(scales):
        state_space = model.make_state_space_model(len(values), tf.unstack(scales))
        return ms.probability.log_prob(state_space, values[:, None], mask=np.isnan(values))

    def loss(log_scales):
        scales = tf.exp(log_scales)
        priors = [p.prior.log_prob(scales[i]) for i, p in enumerate(model.parameters)]
        return -(log_likelihood(scales) + sum(priors) + tf.reduce_sum(log_scales)) / len(values)

    objective = tf.function(lambda x: tfp.math.value_and_gradient(loss, x), autograph=False)
    start = tf.math.log([parameter.prior.quantile(0.5) for parameter in model.parameters])
    result = tfp.optimizer.lbfgs_minimize(
        objective, start, max_iterations=iterations, tolerance=1e-3
    )
    return tf.exp(result.position), bool(result.converged)


def predict(model, scales, values, forecast):
    """The mean and standard deviation of each value given the earlier ones, and of the future."""
    values = np.concatenate([values, np.full(forecast, np.nan)])
    state_space = model.make_state_space_model(len(values), tf.unstack(scales))
    result = tf.function(state_space.forward_filter)(values[:, None], np.isnan(values))
    return result.observation_means.numpy().ravel(), np.sqrt(result.observation_covs).ravel()


def draw(series, period, mean, deviation):
    observed, ahead = len(series), len(mean) - len(series)
    step = (series.index[-1] - series.index[0]) / (observed - 1)
    times = series.index.append(series.index[-1] + step * pd.Index(range(1, ahead + 1)))
    figure = Figure(figsize=(10, 7), layout="constrained")
    views = {"Whole series": 0, "Last stretch": max(observed - max(ahead, 30), 0)}
    for axes, (title, start) in zip(figure.subplots(2), views.items()):
        axes.plot(series.iloc[start:], ".", color="0.2", markersize=3, label="observed")
        # The first predictions have not seen a whole season, and their errors dwarf the rest.
        fitted = slice(max(start, min(observed // 2, int(period) + 5)), observed)
        for label, part in {"one step ahead": fitted, "forecast": slice(observed, None)}.items():
            (line,) = axes.plot(times[part], mean[part], linewidth=1, label=f"{label} (95%)")
            low, high = mean[part] + 1.96 * deviation[part] * np.array([[-1], [1]])
            axes.fill_between(
                times[part], low, high, color=line.get_color(), alpha=0.2, linewidth=0
            )
        axes.set_title(title)
        axes.set_ylabel(series.name, parse_math=False)
    figure.axes[0].legend()
    return figure


def read_series():
    path = CSV.value or importlib.resources.files("statsmodels") / "datasets/co2/co2.csv"
    options = TIME_COLUMN, VALUE_COLUMN, DATE_FORMAT, DECIMAL, ENCODING, SKIP_ROWS
    given = {flag.name: flag.value for flag in options if flag.value}
    try:
        series = csv_series.read_series(path, **given)
    except ValueError as error:
        raise app.UsageError(str(error)) from None
    if series.count() < 3:
        raise app.UsageError(f"{path} has {series.count()} values. A fit needs at least 3.")
    if series.nunique() == 1:
        raise app.UsageError(f"Every value in {path} is {series.max():g}. There is nothing to fit.")
    return series


def main(argv):
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Give the file as --csv.")
    plot = pathlib.Path(PLOT.value)
    if not plot.parent.is_dir() or plot.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise app.UsageError(f"--plot={plot} must be a png, pdf, svg or jpg in an existing folder.")
    series = read_series()
    period = natural_period(series.index) if PERIOD.value is None else PERIOD.value
    print(
        f"{series.name}: {len(series):,} steps from {series.index[0]} to {series.index[-1]}, "
        f"{series.isna().sum():,} missing, " + (f"period {period:.4g}" if period else "no season")
    )

    values = series.to_numpy()
    model = build_model(values, period, HARMONICS.value)
    scales, converged = fit(model, values, ITERATIONS.value)
    if not converged:
        print("The fit has not converged. More --iterations may improve it.")
    for parameter, scale in zip(model.parameters, scales):
        print(f"{parameter.name.replace('/_', ' '):26} {scale:.3g}")

    forecast = len(series) // 10 if FORECAST.value is None else FORECAST.value
    draw(series, period, *predict(model, scales, values, forecast)).savefig(plot)
    print(f"Wrote {plot}")


if __name__ == "__main__":
    app.run(main)
