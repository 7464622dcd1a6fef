"""Memories for reinforcement learning, which live in a session's variables."""

from nnwrap.memory.episodes import EpisodeMemory
from nnwrap.memory.replay import ReplayBuffer

__all__ = ["EpisodeMemory", "ReplayBuffer"]
