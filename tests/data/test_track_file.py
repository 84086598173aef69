import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from track_shapes import angles, figure_of_eight, hairpins, oval, polygon, write_track

from safeclone.errors import InputError
from safeclone.tasks.racing.track_drawing import outline
from safeclone.tasks.racing.track_file import edge_clearance, edge_judge, load_track

L_SHAPE = polygon(np.array([0, 20, 20 + 8j, 10 + 8j, 10 + 16j, 16j]))
NOISE = np.random.default_rng(0).normal(0, 0.004, (2, 1500))
SHAPES = {
    "oval": (oval(), 1.0, 1.0),
    "clockwise, off centre": (oval()[::-1], 0.2, 1.8),
    "varying width": (oval(), 1 + 0.4 * np.sin(5 * angles(200)), 1 + 0.3 * np.cos(7 * angles(200))),
    "dense and noisy": (oval(1500) + NOISE[0] + 1j * NOISE[1], 1.0, 1.0),
    "full scale": (60 * oval(900), 5.0, 6.0),
    "figure of eight": (figure_of_eight(), 1.0, 1.0),
    "square corners": (L_SHAPE, 1.1, 1.1),
    "acute corners": (polygon(np.array([0, 30, 8 + 16j])), 1.1, 1.1),
    "hairpins": (hairpins(1.1), 1.0, 1.0),
    "hairpins with no infield": (hairpins(0.9), 1.0, 1.0),
}


def xy(points):
    return np.stack([points.real, points.imag], axis=-1)


def assert_usable(path):
    track = load_track(path)
    assert np.ptp(track.lengths) == 0
    start, end = track.knots[[0, -1]]
    assert np.abs(end[1:3] - start[1:3]).max() < 1e-6
    assert abs(np.sin((end[3] - start[3]) / 2)) < 1e-9
    for sign, side in ((1, track.left), (-1, track.right)):
        assert (sign * track.curvatures * np.maximum(side, np.roll(side, -1))).max() <= 0.7 + 1e-9
    _, left, right = outline(track, 29)
    clearance = edge_clearance(path, xy(np.stack([left, right])), np.linspace(0, 1, len(left)))
    assert clearance.min() >= 0
    return track, clearance


@pytest.mark.parametrize("name", SHAPES)
def test_the_track_closes_is_regular_and_fills_the_road_without_leaving_it(tmp_path, name):
    points, right, left = SHAPES[name]
    track, clearance = assert_usable(write_track(tmp_path / "t.csv", points, right, left))
    assert np.median(clearance) < 0.02 * np.mean(left + right)
    assert bool(track.repairs) == any(word in name for word in ("corners", "hairpins", "noisy"))
    assert (track.left + track.right).min() > 0.6 * np.min(left + right)


@settings(max_examples=8)
@given(st.integers(0, 10_000))
def test_random_circuits_are_usable(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(12, 25, 9) * np.exp(1j * (angles(9) + rng.uniform(-0.15, 0.15, 9)))
    path = tmp_path_factory.mktemp("track") / "t.csv"
    assert_usable(write_track(path, polygon(corners), *rng.uniform(0.7, 1.3, 2)))


def test_a_circle_keeps_its_curvature_and_right_comes_before_left(tmp_path):
    track = load_track(write_track(tmp_path / "t.csv", 10 * np.exp(1j * angles(300)), 0.8, 1.3))
    assert track.length == pytest.approx(20 * np.pi, rel=1e-3)
    np.testing.assert_allclose(track.curvatures, 0.1, rtol=2e-3)
    np.testing.assert_allclose(track.right, 0.8, atol=0.01)
    np.testing.assert_allclose(track.left, 1.3, atol=0.01)


def test_repairs_name_each_corner_and_stay_out_of_the_infield(tmp_path):
    square = np.array([0, 20, 20 + 20j, 20j])
    track = load_track(write_track(tmp_path / "t.csv", polygon(square)))
    assert len(track.repairs) == 4
    assert any("line 52" in repair for repair in track.repairs)
    _, left, right = outline(track, 29)
    assert np.abs(xy(left) - 10).max(axis=1).min() >= 9
    assert np.abs(xy(right) - 10).max() <= 11
    assert np.abs(left - (1 + 1j)).min() < 0.3, "the apex is still there to be used"


def test_clearance_agrees_with_polygons_through_the_ends_of_the_normals(tmp_path):
    points, left = oval(60), 1 + 0.4 * np.sin(5 * angles(60))
    path = write_track(tmp_path / "t.csv", points, 0.7, left)
    ahead = np.sign(np.roll(points, -1) - points)
    normals = 1j * np.sign(ahead + np.roll(ahead, 1))
    probes = np.random.default_rng(0).uniform([-17, -11], [17, 11], (20_000, 2))
    inside = Polygon(xy(points - 0.7 * normals)).contains_points(probes)
    inside &= ~Polygon(xy(points + left * normals)).contains_points(probes)
    clearance = edge_clearance(path, probes)
    assert inside[clearance > 1e-3].all()
    assert not inside[clearance < -0.02].any()
    assert edge_clearance(path, [np.nan, 0]) == -np.inf


def test_searches_stay_on_their_own_road_at_a_crossing(tmp_path):
    path = write_track(tmp_path / "t.csv", figure_of_eight())
    on_second_road = xy(figure_of_eight()[228])
    assert edge_clearance(path, on_second_road, laps=0.75) > 0.9
    assert edge_clearance(path, on_second_road, laps=0.25) < -1

    track = load_track(path)
    s = np.linspace(-5, track.length + 5, 400, dtype=np.float32)
    there_and_back = jax.vmap(lambda s: track.to_track(*track.to_world(s, 0.8, 0.1), s - 0.5))
    np.testing.assert_allclose(
        jax.jit(there_and_back)(s), np.broadcast_arrays(s, 0.8, 0.1), atol=1e-3
    )


@pytest.mark.parametrize("name", ["figure of eight", "square corners", "varying width"])
def test_the_jax_judge_agrees_on_any_lap(tmp_path, name):
    path = write_track(tmp_path / "t.csv", *SHAPES[name])
    track = load_track(path)
    rng = np.random.default_rng(0)
    line, left, right = (curve[:-1] for curve in outline(track, 3))
    points = left + rng.uniform(-0.2, 1.2, (2, len(line))) * (right - left)
    laps = np.arange(len(line)) / len(line) + np.array([[-1], [3]])
    s = laps * track.length + rng.uniform(-1, 1, laps.shape)
    judge = jax.jit(edge_judge(path, track))
    expected = edge_clearance(path, xy(points), laps)
    assert 0.1 < np.mean(expected < 0) < 0.5
    np.testing.assert_allclose(judge(points.real, points.imag, s), expected, atol=1e-3)
    assert (judge(points.real, points.imag, s * np.nan) == -np.inf).all()


def test_progress_ignores_a_nearby_stretch_and_reversing_earns_no_lap(tmp_path):
    track = load_track(write_track(tmp_path / "t.csv", hairpins(1.1)))
    out = np.arange(-3, track.length + 3, 0.3, dtype=np.float32)
    s = np.concatenate([out, out[::-1]])

    def follow(near, s):
        x, y, psi = track.to_world(s, 0.6 * track.widths(s)[0], 0.2)
        found = track.to_track(x, y, (psi + np.pi) % (2 * np.pi) - np.pi, near)
        return found[0], found

    found, _, e_psi = jax.lax.scan(follow, s[0], s)[1]
    np.testing.assert_allclose(found, s, atol=2e-3)
    np.testing.assert_allclose(e_psi, 0.2, atol=2e-3)


def test_repeated_points_change_nothing(tmp_path):
    plain = load_track(write_track(tmp_path / "a.csv", oval()))
    repeated = np.append(np.repeat(oval(), 1 + np.arange(200) % 3), oval()[0])
    same = load_track(write_track(tmp_path / "b.csv", repeated))
    np.testing.assert_array_equal(plain.knots, same.knots)
    np.testing.assert_array_equal(plain.left, same.left)


@pytest.mark.parametrize(
    ("points", "width", "message"),
    [
        (10 * np.exp(1j * angles(200))[:101], 1, r"line 102: the loop is open.* 20\.00 m"),
        (oval()[:3], 1, "3 distinct points"),
        (np.zeros(9, complex), 1, "1 distinct points"),
        (oval(), -1, "line 2: a width is negative"),
        (oval(), 0, "no width"),
        (oval(), 1000, "both in metres"),
        (oval() + 5e6j, 1, "Subtract the first point"),
        (oval() * 1e6, 1, "both in metres"),
        (oval()[[*range(50), 51, 50, *range(52, 200)]], 1, "line 5[23]: .* doubles back"),
    ],
)
def test_bad_tracks_are_named(tmp_path, points, width, message):
    with pytest.raises(InputError, match=message):
        load_track(write_track(tmp_path / "t.csv", points, width, width))


def test_a_race_line_is_recognised(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("# 17b4\n# 603f\n# s_m; x_m; y_m; psi_rad\n0.0;1.0;2.0;3.0\n")
    with pytest.raises(InputError, match=r"line 3: .*race line"):
        load_track(path)
