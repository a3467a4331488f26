"""A rank as the exchange sees it, with no compiler: the real session, shared cache and node cache."""

from compile_once.core.exchange.claims import DEFAULT_STORE_BYTES
from compile_once.core.exchange.session import Session
from compile_once.core.exchange.wait_policy import WaitPolicy
from compile_once.core.reporting.stats import Stats
from compile_once.core.shared_cache import SharedCache
from compile_once.core.utils.faults import Faults


class Member:
    def __init__(self, client, root, *, grace_s=0.01, timeout_s=100, store_bytes=DEFAULT_STORE_BYTES, **parts):
        self.client, self.rank = client, client.rank
        self.wait_policy = WaitPolicy(grace_s, lambda: timeout_s)
        root.mkdir(parents=True, exist_ok=True)
        self.session = Session(
            client, node_id=root.name, cpu_pool_id="", stack="", wait_policy=self.wait_policy, store_bytes=store_bytes
        )
        parts = {"stats": Stats(), "faults": Faults(strict=True), "to_send": dict, "since": 0} | parts
        get_claims = lambda: None if client.lost else self.session.claims
        self.cache = SharedCache(
            root, root / f".run{self.rank}", get_claims=get_claims, wait_timeout_s=lambda: timeout_s, **parts
        )
        self.session.serve_node(self.cache.node_cache.newest, self.cache.encoded)

    def leave(self):
        self.session.close()
