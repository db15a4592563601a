from . import model_selection as model_selection
from .api.bootstrap import bootstrap as bootstrap
from .api.compare import compare as compare
from .api.compare_folds import compare_folds as compare_folds
from .api.comparison import Comparison as Comparison
from .api.decompose import decompose as decompose
from .errors import InputError as InputError
from .io.options import ReadOptions as ReadOptions
from .io.table import read_table as read_table
from .losses import Loss as Loss
from .models.kinds.boosting import Boosting as Boosting
from .models.kinds.estimator import Estimator as Estimator
from .models.kinds.forest import Forest as Forest
from .models.kinds.glm import GLM as GLM
from .models.kinds.knn import KNN as KNN
from .models.kinds.lasso import Lasso as Lasso
from .models.kinds.linear import Linear as Linear
from .models.kinds.ridge import Ridge as Ridge
from .models.kinds.tree import Tree as Tree
from .results.comparison import Candidate as Candidate
from .splits import Holdout as Holdout
from .splits import KFold as KFold
from .splits import LeaveOneOut as LeaveOneOut
from .splits import OutOfBag as OutOfBag
from .splits import TimeSplit as TimeSplit
from .tutorial.lesson import lesson as lesson

__version__: str
