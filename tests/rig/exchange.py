"""A rank as the exchange sees it, with no compiler: the real session, shared cache and node cache."""

import contextlib

from compile_once.core.entries import Peers, SharedCache
from compile_once.core.entries.places import KernelFolder
from compile_once.core.exchange.claims import DEFAULT_STORE_BYTES
from compile_once.core.exchange.session import Session
from compile_once.core.exchange.wait_policy import WaitPolicy
from compile_once.core.recorder.stats import Stats
from compile_once.core.utils.faults import Faults


class Member:
    def __init__(self, client, root, *, grace_s=0.01, timeout_s=100, store_bytes=DEFAULT_STORE_BYTES):
        self.client, self.rank = client, client.rank
        self.wait_policy = WaitPolicy(grace_s, lambda: timeout_s)
        self.wait_timeout_s = self.wait_policy.timeout_s
        (run_dir := root / f".run{self.rank}").mkdir(parents=True, exist_ok=True)
        self.session = Session(
            client,
            node_id=root.name,
            cpu_pool_id="",
            stack="",
            wait_policy=self.wait_policy,
            store_bytes=store_bytes,
            run_dir=run_dir,
        )
        self.stats, self.faults, self.scope = Stats(), Faults(strict=True), contextlib.ExitStack()
        self.node = KernelFolder(root, run_dir, self.stats)
        self.peers = Peers(self, self.stats, self.faults)
        self.cache = SharedCache(self.node, self.peers, self.stats, self.faults)
        self.session.serve_node(self.cache.newest_names, self.cache.encoded)

    def claims(self):
        return None if self.client.lost else self.session.claims

    def get_or_claim(self, key):
        return self.cache.get_or_claim(key, self.scope)

    def leave(self):
        self.scope.close()
        self.session.close()
