"""The config's prices: which one a GPU gets, and what is refused."""

import pytest

from gpuslice_placer.engine.model.config import SchedulerConfig
from gpuslice_placer.engine.model.gpu_hour_prices import PriceList
from gpuslice_shared.base.errors import BadInput


@pytest.mark.parametrize(
    ("model", "winner", "others"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100 80gb", ["a100", "nvidia a100", "a100 40gb", "a10"]),
        ("NVIDIA H100 80GB HBM3", "H100-SXM", ["h100", "h100 pcie"]),
        ("NVIDIA GeForce RTX 4090 D", "rtx4090d", ["rtx 4090", "nvidia geforce rtx 4090"]),
        ("NVIDIA GeForce RTX 4090", "4090", ["geforce rtx", "nvidia", "rtx4090d"]),
        ("NVIDIA GeForce RTX 3060", "rtx", ["nvidia"]),
        ("Tesla T4", "nvidia", ["l4"]),
    ],
)
def test_the_most_specific_name_gives_the_price_in_any_order(model, winner, others):
    prices = ((winner, 1.0), *((name, 9.0) for name in others))
    assert PriceList(0, prices).price_of(model) == PriceList(0, prices[::-1]).price_of(model) == 1


def test_the_first_of_equals_wins_and_no_match_is_no_price():
    prices = PriceList(0, (("a100", 0.0), ("80gb", 2.0)))
    assert (prices.price_of("NVIDIA A100-SXM4-80GB"), prices.price_of("NVIDIA A10")) == (0, None)


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        ({"h100": "$2"}, "prices.h100.*no currency"),
        ({"h100": "0,30"}, "such as 0.30"),
        ({"h100": None}, "not a price"),
        ({"h100": "-1"}, "prices.h100"),
        ({"h100": "nan"}, "prices.h100"),
        ({"rtx 4090": 1, "RTX4090": 2}, "rtx 4090 and RTX4090 are the same model"),
    ],
)
def test_a_bad_price_is_named(prices, message):
    with pytest.raises(BadInput, match=message):
        SchedulerConfig.parse({"prices": prices})
