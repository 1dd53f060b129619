import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from gym_facade.server.long_paths import HeadLimiter


def request(path, body):
    return b"POST %s HTTP/1.1\r\ncookie: x\r\ncontent-length: %d\r\n\r\n%s" % (path, len(body), body)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from([1, 32_767, 32_768, 100_000]), st.lists(st.integers(0, 140_000), max_size=6))
def test_only_the_path_is_cut_however_the_bytes_arrive(length, cuts):
    path = b"/" + b"x" * length
    body = b"x" * 40_000
    sent = request(path, body) + request(b"/next", body)
    edges = sorted({0, *cuts, len(sent)})
    limiter = HeadLimiter()
    admitted = b"".join(limiter.admitted(sent[start:end]) for start, end in itertools.pairwise(edges))
    assert admitted == request(path[:32_768], body) + request(b"/next", body)
    assert not limiter.is_too_large
