"""The history of the config's `prices`, by which a report prices each hour as it was priced at the time."""

from math import inf

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.model.gpu_hour_prices import PriceList


class PriceHistory:
    """Adds a price list to the engine's changes whenever the config's prices differ from the last list."""

    def __init__(self, stored: list[PriceList]) -> None:
        self.stored = tuple(stored)  # Oldest first.
        self._newest = stored[-1] if stored else PriceList(-inf, ())  # It may be waiting for its commit.

    def follow_config(self, engine: Engine) -> None:
        """Put the config's prices in force from now on. A clock in doubt might date them back, so then they wait."""
        prices = tuple(engine.config.prices.items())
        if prices == self._newest.prices or engine.timers.clock_in_doubt:
            return
        self._newest = PriceList(max(engine.now, self._newest.since + 0.001), prices)
        engine.state.changes.price_lists.append(self._newest)
        engine.unmanaged_usage.store_all()  # Such use is spread evenly over its run, so no run should span the change.

    def committed(self, price_lists: list[PriceList]) -> None:
        """Note that these lists are durable."""
        self.stored += tuple(price_lists)

    def undo(self) -> None:
        """Forget the lists that could not be stored, so that the next event tries again."""
        self._newest = self.stored[-1] if self.stored else PriceList(-inf, ())
