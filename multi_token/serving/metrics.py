"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("multi_token_requests", "Responses sent.", ["route", "status"], registry=registry)
        self.answers = Counter("multi_token_answers", "Answers ended.", ["finish_reason"], registry=registry)
        self.tokens = Counter(
            "multi_token_tokens", "Prompt, cached and completion tokens.", ["kind"], registry=registry
        )
        self.active = Gauge("multi_token_active_answers", "Answers being prepared, queued or run.", registry=registry)
        self.media_cache = Gauge("multi_token_media_cache_bytes", "Encoded media in memory.", registry=registry)
        self.first_token = Histogram(
            "multi_token_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )
