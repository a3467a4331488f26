"""A rank as the exchange sees it, with no compiler: the real session, supply and node cache."""

from compile_once.core.exchange.claims import DEFAULT_STORE_BYTES, Patience
from compile_once.core.exchange.session import Session
from compile_once.core.faults import Faults
from compile_once.core.supply import Supply
from compile_once.core.tally import Tally


class Member:
    def __init__(self, link, root, *, grace_s=0.01, timeout_s=100, store_bytes=DEFAULT_STORE_BYTES, **parts):
        self.link, self.rank = link, link.seat.rank
        self.patience = Patience(grace_s, lambda: timeout_s)
        root.mkdir(parents=True, exist_ok=True)
        self.session = Session(
            link, node_id=root.name, cpu_pool_id="", stack="", patience=self.patience, store_bytes=store_bytes
        )
        parts = {"tally": Tally(), "faults": Faults(strict=True), "for_peers": dict, "since": 0} | parts
        peers = lambda: None if link.lost else self.session.claims
        self.supply = Supply(root, root / f".run{self.rank}", peers=peers, wait_timeout_s=lambda: timeout_s, **parts)
        self.session.serve_node(lambda: self.supply.cache.newest(1000), self.supply.encoded)

    def leave(self):
        self.session.stop_serving()
        self.link.close()
