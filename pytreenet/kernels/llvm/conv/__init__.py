"""The compiled convolutions. `depthwise`, `direct` and `winograd` are algorithms of the registry.

Each has helpers named after it. `windows` and `weights` are shared by `direct` and `winograd`.
"""
