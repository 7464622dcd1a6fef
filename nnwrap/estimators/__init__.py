"""Networks as scikit-learn estimators. `import nnwrap` does not import this package."""

from nnwrap.core.extras import optional

optional("sklearn", "sklearn")  # first, so that the error has the install command

from nnwrap.estimators.classifier import NetworkClassifier  # noqa: E402
from nnwrap.estimators.regressor import NetworkRegressor  # noqa: E402

__all__ = ["NetworkClassifier", "NetworkRegressor"]
