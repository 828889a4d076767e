//! One HTML file that needs no network and no script. The template engine escapes every value, and the
//! page's own policy forbids scripts and requests.

use minijinja::{Environment, Error, UndefinedBehavior, Value, value::Serde};

use super::Document;

const TEMPLATES: [(&str, &str); 4] = [
    ("page.html", include_str!("page.html")),
    ("flow.html", include_str!("flow.html")),
    ("icons.html", include_str!("icons.html")),
    ("style.css", include_str!("style.css")),
];

impl Document {
    pub fn html(&self) -> Result<String, Error> {
        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.add_global("version", env!("CARGO_PKG_VERSION"));
        for (name, source) in TEMPLATES {
            templates.add_template(name, source)?;
        }
        Ok(templates.get_template("page.html")?.render(Value::from(Serde(self)))? + "\n")
    }
}
