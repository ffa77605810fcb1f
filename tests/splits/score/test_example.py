import pytest

from examples import leaky_videos


@pytest.mark.slow
def test_a_random_split_flatters_and_one_by_video_does_not(client):
    found = leaky_videos.experiment(3, client)
    random, by_key, by_pixels = (v for (model, _), v in found.items() if "neighbour" in model)
    assert (random["score"] - random["truth"]).min() > 0.15
    assert abs((by_key["score"] - by_key["truth"]).mean()) < 0.1
    assert (by_key["by group"] > 1.5 * by_key["binomial"]).all()
    assert by_pixels["whole"].min() > 0.5
