//! The Rust side of the script language; `tests/interop/bbolt/script.go` is the other.
//!
//! A write transaction is always open. A line is `commit`, `rollback`, `dump`, or
//! `VERB PATH KEY VALUE` with the last two in hex and possibly empty. Each letter of the path is a
//! bucket's name, and the first is created if it is missing.

use std::path::Path;

use retcd_bolt::{Bucket, BucketMut, Db, Entry, Options, Result, WriteTx};

use super::Settings;

const KEYS_LISTED: usize = 20;

pub(crate) fn run(path: &Path, settings: Settings, script: &str) -> Result<Vec<String>> {
    let options = Options::default().page_size(settings.page_size).store_freelist(settings.store_freelist);
    let db = Db::open(path, options.create(true))?;
    let mut tx = db.write()?;
    let mut answers = Vec::new();
    for line in script.lines() {
        answers.push(match line.split(' ').collect::<Vec<_>>()[..] {
            [end @ ("commit" | "rollback")] => {
                if end == "commit" {
                    tx.commit()?
                } else {
                    drop(tx)
                }
                tx = db.write()?;
                "ok".to_owned()
            }
            ["dump"] => dump(tx.root())?,
            [verb, path, key, value] => match enter(&mut tx, path.as_bytes())? {
                Some(bucket) => {
                    apply(bucket, verb, &hex::decode(key).unwrap(), &hex::decode(value).unwrap())?
                }
                None => "no bucket".to_owned(),
            },
            _ => panic!("bad line {line:?}"),
        });
    }
    Ok(answers)
}

fn enter<'tx>(tx: &'tx mut WriteTx, path: &[u8]) -> Result<Option<BucketMut<'tx>>> {
    let top = Some(tx.create_bucket_if_missing(&path[..1])?);
    path[1..]
        .chunks(1)
        .try_fold(top, |bucket, name| bucket.map_or(Ok(None), |bucket| bucket.into_bucket(name)))
}

fn apply(mut bucket: BucketMut, verb: &str, key: &[u8], value: &[u8]) -> Result<String> {
    let outcome = |is_done| if is_done { "ok" } else { "refused" }.to_owned();
    Ok(match verb {
        "put" => outcome(bucket.put(key, value).is_ok()),
        "delete" => outcome(bucket.delete(key).is_ok()),
        "create" => outcome(bucket.create_bucket(key).is_ok()),
        "drop" => outcome(matches!(bucket.delete_bucket(key), Ok(true))),
        "get" => bucket.get(key)?.map_or("none".to_owned(), hex::encode),
        "seek" => first_keys(bucket.view().iter_from(key))?,
        "last" => {
            let mut cursor = bucket.cursor();
            first_keys(std::iter::from_fn(|| cursor.prev().transpose()))?
        }
        "sequence" => bucket.next_sequence().to_string(),
        "fill" => {
            bucket.set_fill_percent(f64::from(key[0]) / 100.0);
            outcome(true)
        }
        _ => panic!("unknown verb {verb}"),
    })
}

fn first_keys<'tx>(entries: impl Iterator<Item = Result<Entry<'tx>>>) -> Result<String> {
    let keys = entries.take(KEYS_LISTED).map(|entry| Ok(hex::encode(entry?.key)));
    Ok(keys.collect::<Result<Vec<_>>>()?.join(","))
}

fn dump(bucket: Bucket) -> Result<String> {
    let item = |Entry { key, value, .. }| {
        Ok(match bucket.bucket(key)? {
            Some(nested) => format!("{}:{}", hex::encode(key), dump(nested)?),
            None => format!("{}={}", hex::encode(key), hex::encode(value)),
        })
    };
    let items = bucket.iter().map(|entry| item(entry?)).collect::<Result<Vec<_>>>()?;
    Ok(format!("{}{{{}}}", bucket.sequence(), items.join(",")))
}
