//! Label selectors, as objects hold them.

use serde::Deserialize;
use tracer_model::cluster::{LabelSelector, Labels, Requirement};

structs! { strict
    ApiSelector { match_labels: Labels, match_expressions: Vec<Expression> }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawExpression")]
pub struct Expression(Requirement);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawExpression {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl TryFrom<RawExpression> for Expression {
    type Error = &'static str;

    fn try_from(
        RawExpression { key, operator, values }: RawExpression,
    ) -> Result<Self, Self::Error> {
        use Operator::*;
        match (&operator, values.is_empty()) {
            (In | NotIn, true) => Err("In and NotIn need values"),
            (Exists | DoesNotExist, false) => Err("Exists and DoesNotExist take no values"),
            _ => {
                let is_negated = matches!(operator, NotIn | DoesNotExist);
                Ok(Self(Requirement { key, values, is_negated }))
            }
        }
    }
}

impl From<ApiSelector> for LabelSelector {
    fn from(selector: ApiSelector) -> Self {
        let mut all = Self::of(&selector.match_labels);
        all.0.extend(selector.match_expressions.into_iter().map(|it| it.0));
        all
    }
}
