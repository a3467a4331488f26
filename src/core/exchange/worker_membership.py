"""Keeps a worker process joined to the store that its rank has joined."""

import atexit

from ..settings import DEFAULT_WAIT_S, Settings
from ..worker_env import WorkerEnv
from .claims import Claims
from .session import SessionInfo


class WorkerMembership:
    """A worker's counterpart of its rank's `Membership`. It follows the session that the rank has written."""

    def __init__(self, worker_env: WorkerEnv) -> None:
        self._env, self._settings = worker_env, Settings(**worker_env.settings)
        self._claims: Claims | None = None
        self._joined: object = None

    @property
    def rank(self) -> int:
        return info.rank_info.rank if (info := SessionInfo.of_parent(self._env)) else 0

    def claims(self) -> Claims | None:
        if not (info := SessionInfo.of_parent(self._env)):
            return None
        if not (claims := self._claims) or self._joined != (info.rank_info, info.node):  # The rank has a new store.
            if claims:
                claims.client.close()
            env, settings = self._env, self._settings
            claims = info.connect(env.stack, settings.leader_grace_s, settings.store_bytes, env.run_dir)
            self._claims, self._joined = claims, (info.rank_info, info.node)
            atexit.register(claims.client.close)
        return None if claims.client.lost else claims

    claims_if_connected = claims

    def wait_timeout_s(self) -> float:
        info = SessionInfo.of_parent(self._env)
        return info.wait_timeout_s if info else self._settings.wait_timeout_s or DEFAULT_WAIT_S

    def compile_threads(self) -> int:
        return 1
