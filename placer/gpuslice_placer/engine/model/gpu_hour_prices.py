"""What a GPU-hour costs in money, by model. The prices by which placement ranks hosts are another thing."""

from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.gpu_names import card_words, specificity, words
from gpuslice_shared.spec.fields import Name


def _plain_number(value: object) -> object:
    try:
        float(str(value))
    except ValueError:
        raise BadInput(f"{value!r} is not a price; write a number with no currency, such as 0.30") from None
    return value


def _each_model_once(prices: dict[str, float]) -> dict[str, float]:
    seen: dict[frozenset[str], str] = {}
    for name in prices:
        if (first := seen.setdefault(words(name), name)) != name:
            raise BadInput(f"{first} and {name} are the same model")
    return prices


_Price = Annotated[float, Field(ge=0, le=10**9, allow_inf_nan=False), BeforeValidator(_plain_number)]
GpuHourPrices = Annotated[dict[Name, _Price], Field(max_length=256), AfterValidator(_each_model_once)]


class PriceList(NamedTuple):
    """The config's `prices`, which are in force from a time until the next list."""

    since: float
    prices: tuple[tuple[str, float], ...]  # Each model as the config names it, with its price, in the config's order.

    def price_of(self, model: str) -> float | None:
        """Return the price for a driver's name of a GPU: that of the most specific match, or the first of equals."""
        matches = [(name, price) for name, price in self.prices if model and words(name) <= card_words(model)]
        if not matches:
            return None
        _, price = max(matches, key=lambda match: specificity(match[0], model))
        return price
