from conformance.operators_page import PAGE, current_page


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "run tests/conformance/operators_page.py"


def test_no_standard_operator_is_missing():
    assert "| missing |" not in current_page()
