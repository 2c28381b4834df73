"""Importing Lite changes nothing in Python or torch, and a job that returns takes its patches back."""

from types import SimpleNamespace

from lite.adapters.patches import Patches, patched


def test_jobs_share_a_patch_until_the_last_releases_it():
    owner = SimpleNamespace(value=1)

    def doubled():
        return patched(owner, "value", lambda value: 2 * value)

    first, second = Patches(), Patches()
    first.hold(doubled)
    first.hold(doubled)
    second.hold(doubled)
    first.release()
    assert owner.value == 2
    second.release()
    assert owner.value == 1
    first.renew()
    assert owner.value == 2
    first.release()
    assert owner.value == 1


def test_a_patch_on_an_inherited_attribute_leaves_no_copy_behind():
    class Child(SimpleNamespace):
        pass

    with patched(Child, "__repr__", lambda original: lambda self: "patched"):
        assert repr(Child()) == "patched"
    assert "__repr__" not in vars(Child)


def test_another_librarys_later_patch_stays():
    owner = SimpleNamespace(value="torch's")
    with patched(owner, "value", lambda value: "Lite's"):
        owner.value = "theirs"
    assert owner.value == "theirs"
