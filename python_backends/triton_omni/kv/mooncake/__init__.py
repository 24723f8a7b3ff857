"""The store for several hosts. Only `client` touches Mooncake's package, and only when it connects."""
