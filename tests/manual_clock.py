"""A clock for testing timeouts without waiting."""


class ManualClock:
    """Advances only when `sleep` is called, by the code under test or by the test itself."""

    def __init__(self, on_sleep=lambda: None):
        self.now = 0.0
        self.on_sleep = on_sleep

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.on_sleep()
