//! Predicts the files that an item will touch from the paths in its text.

use crate::model::Item;

const MAX_PATH_COUNT: usize = 32;
const MAX_PATH_BYTES: usize = 256;
/// A word without a slash is a path only with one of these extensions, which excludes `user.name` and `1.2`.
const FILE_EXTENSIONS: &str = "c cc cpp cs css go h html java js json jsx kt lock md mod php py rb rs sh sql swift \
    toml ts tsx txt vue xml yaml yml";

pub(super) fn predict_touches(item: &mut Item) {
    let is_delimiter = |c: char| !c.is_ascii_graphic() || "`\"',;<>|".contains(c);
    let words = [&item.title, &item.description].into_iter().flat_map(|text| text.split(is_delimiter));
    for path in words.filter_map(extract_path) {
        if item.predicted_touches.len() < MAX_PATH_COUNT && !item.predicted_touches.contains(&path) {
            item.predicted_touches.push(path);
        }
    }
}

fn extract_path(word: &str) -> Option<String> {
    if word.len() > MAX_PATH_BYTES || !word.contains('.') || word.contains("://") {
        return None;
    }
    let word = word.rsplit("](").next()?.split([':', '#']).next()?;
    let word = word.trim_start_matches(['(', '[', '*']).trim_end_matches(['.', ')', ']', '*', '_', '!', '?']);
    let path = word.replace('\\', "/");
    let path = path.trim_start_matches("./").trim_start_matches('/');
    let (stem, extension) = path.rsplit_once('.')?;
    let is_file = match path.contains('/') {
        true => extension.starts_with(char::is_alphabetic) && extension.chars().all(char::is_alphanumeric),
        // `Node.js` is a product name.
        false => {
            FILE_EXTENSIONS.split(' ').any(|known| known == extension)
                && !(extension == "js" && stem.starts_with(char::is_uppercase))
        }
    };
    (is_file && !stem.is_empty() && !path.contains("..")).then(|| path.to_owned())
}
