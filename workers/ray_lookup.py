"""Ray tasks look prices up in a replicated table and count sales in a sharded one.

Starts a local Ray, checks every answer and exits. On a cluster, replace the call to `ray.init` with `ray.init("auto")`.
"""

import os

import numpy as np
import ray

import shmrt
from shmrt.ray import ReplicatedTable, ShardedTable, replicate

PRODUCTS, ORDERS, TASKS = 200_000, 50_000, 8


def orders(day: int) -> np.ndarray:
    return np.random.default_rng(day).integers(0, PRODUCTS, ORDERS)


@ray.remote
def sell(day: int, prices: ReplicatedTable, sold: ShardedTable) -> int:
    products = orders(day)
    sold.add(products, 1, token=f"day {day}")  # with a token, it counts once even if Ray runs this task again
    return int(prices.lookup(products).sum())


def main() -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init("local", num_cpus=2, object_store_memory=200 << 20, include_dashboard=False)
    products = np.arange(PRODUCTS)
    cents = products % 997 + 100
    with (
        shmrt.DenseHashTable("int64", "int32", data=(products, cents)) as catalogue,
        replicate(catalogue) as prices,
        ShardedTable("int64", "int64", default_value=0, num_shards=2) as sold,
    ):
        takings = ray.get([sell.remote(day, prices, sold) for day in range(TASKS)])
        assert takings == [cents[orders(day)].sum() for day in range(TASKS)]

        catalogue.add(products, 5)
        prices.refresh()
        assert ray.get(sell.remote(TASKS, prices, sold)) == (cents[orders(TASKS)] + 5).sum()

        everything = np.concatenate([orders(day) for day in range(TASKS + 1)])
        assert np.array_equal(sold.lookup(products), np.bincount(everything, minlength=PRODUCTS))
        print(f"{len(everything):,} orders of {len(sold):,} products, and every answer is right")
    ray.shutdown()


if __name__ == "__main__":
    main()
