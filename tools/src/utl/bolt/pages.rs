//! The `bolt` commands that see a file as pages: `check`, `pages`, `page`, `page-item` and `dump`. They are
//! for looking at damage, so they also show a page that fails its checksum.

use std::path::Path;

use retcd_bolt::{PageContent, ReadTx};
use retcd_disk::{Access, Disk, OsDisk};
use retcd_repair::PageIntegrity;

use super::encoding::{Encoding, quoted_or_hex};
use crate::utl::output::{Output, warning};
use crate::utl::progress::with_progress;
use crate::value::{Record, Value};
use crate::{Exit, Failure, Result};

const RULE: &str = "===============================================";
const ROW_BYTES: usize = 16;

/// What a pass over the file finds at one page id.
enum PageState<'a> {
    Free,
    InUse(InspectedPage<'a>),
    Damaged(&'a retcd_bolt::Error),
}

struct InspectedPage<'a> {
    id: u64,
    bytes: u64,
    overflow: u64,
    content: PageContent<'a>,
}

pub(super) fn check(tx: &ReadTx, out: &mut Output) -> Result {
    let problems = with_progress("Checking", tx.size_bytes(), || tx.check());
    for problem in &problems {
        let record = Record::default().with("page", problem.page).with("offset", problem.offset);
        if out.is_json() {
            out.record(record.with("what", &*problem.what))?;
        } else {
            out.line(problem)?;
        }
    }
    match problems.len() {
        0 if out.is_json() => Ok(()),
        0 => out.line("OK"),
        count => {
            Err(Exit::Error
                .because(format_args!("{count} errors found; keep a copy, and restore from a backup")))
        }
    }
}

pub(super) fn list(tx: &ReadTx, out: &mut Output) -> Result {
    if !out.is_json() {
        out.line("ID       TYPE       ITEMS  OVRFLW\n======== ========== ====== ======")?;
    }
    for_each_page(tx, |id, found| {
        let (kind, items, overflow) = match found {
            PageState::Free => ("free", None, None),
            PageState::Damaged(_) => ("damaged", None, None),
            PageState::InUse(page) => {
                (page.kind(), Some(page.items()), Some(page.overflow).filter(|pages| *pages > 0))
            }
        };
        if out.is_json() {
            let record = Record::default().with("id", id).with("type", kind);
            return out.record(record.with_some("items", items).with_some("overflow", overflow));
        }
        let [items, overflow] =
            [items, overflow].map(|count| count.map(|count| count.to_string()).unwrap_or_default());
        out.line(format_args!("{id:<8} {kind:<10} {items:<6} {overflow:<6}"))
    })
}

pub(super) fn show(tx: &ReadTx, ids: &[u64], values: Encoding, out: &mut Output) -> Result {
    for (position, &id) in ids.iter().enumerate() {
        require_in_file(tx, id)?;
        rule_unless(position == 0, out)?;
        with_page(tx, id, |page| page.print(values, out))??;
    }
    Ok(())
}

pub(super) fn show_all(tx: &ReadTx, values: Encoding, out: &mut Output) -> Result {
    for_each_page(tx, |id, found| match found {
        PageState::Free => Ok(()),
        PageState::InUse(page) => {
            rule_unless(id == 0, out)?;
            page.print(values, out)
        }
        PageState::Damaged(cause) => {
            warning(cause);
            Ok(())
        }
    })
}

/// The key and the value of one item of a leaf page.
pub(super) fn item(tx: &ReadTx, id: u64, index: usize) -> Result<[Vec<u8>; 2]> {
    require_in_file(tx, id)?;
    with_page(tx, id, |page| {
        let kind = page.kind();
        let items = page.items();
        match page.content {
            PageContent::Leaf(entries) if index < entries.len() => {
                Ok([entries[index].0.key.to_vec(), entries[index].0.value.to_vec()])
            }
            _ => Err(Exit::Error.because(format_args!(
                "page {id} is a {kind} of {items} items, not a leaf with an item {index}"
            ))),
        }
    })?
}

/// Prints pages in hex. A run of equal rows is shown as its first row and a star.
pub(super) fn dump(path: &Path, page_size: u32, ids: &[u64], out: &mut Output) -> Result {
    let file = OsDisk.open(path, Access::Read)?;
    let mut bytes = vec![0; page_size as usize];
    for (position, &id) in ids.iter().enumerate() {
        let start = id.saturating_mul(page_size.into());
        file.read_exact_at(&mut bytes, start.min(file.size()?))?;
        if out.is_json() {
            out.record(Record::default().with("id", id).with("bytes", &*bytes))?;
            continue;
        }
        rule_unless(position == 0, out)?;
        let rows = Vec::from_iter(bytes.chunks(ROW_BYTES));
        let mut repeats = 0;
        for (index, row) in rows.iter().enumerate() {
            let is_inner = index > 0 && index + 1 < rows.len();
            repeats = if is_inner && rows[index - 1] == *row { repeats + 1 } else { 0 };
            let shown = match repeats {
                0 => Vec::from_iter(row.chunks(2).map(hex::encode)).join(" "),
                1 => "*".into(),
                _ => continue,
            };
            out.line(format_args!("{:07x} {shown}", start + (index * ROW_BYTES) as u64))?;
        }
        out.line("")?;
    }
    Ok(())
}

/// Visits every page, and skips the overflow pages of each. It goes on past damage, and returns the first
/// error at the end.
fn for_each_page(tx: &ReadTx, mut visit: impl FnMut(u64, PageState<'_>) -> Result) -> Result {
    let (free, mut failure) = match tx.free_pages() {
        Ok(free) => (free, None),
        Err(cause) => {
            warning("the file is damaged, so its free pages are shown as what they last held");
            (Vec::new(), Some(Failure::from(cause)))
        }
    };
    let mut id = 0;
    while id < tx.pages_present() {
        if free.binary_search(&id).is_ok() {
            visit(id, PageState::Free)?;
            id += 1;
            continue;
        }
        // The outer result is that of reading the page, and the inner one that of `visit`.
        let visited = with_page(tx, id, |page| {
            let overflow = page.overflow;
            visit(id, PageState::InUse(page)).map(|()| overflow)
        });
        match visited {
            Ok(overflow) => id += 1 + overflow?,
            Err(cause) => {
                visit(id, PageState::Damaged(&cause))?;
                failure.get_or_insert(cause.into());
                id += 1;
            }
        }
    }
    match failure {
        Some(failure) => Err(failure),
        None => Ok(()),
    }
}

fn with_page<T>(tx: &ReadTx, id: u64, work: impl FnOnce(InspectedPage<'_>) -> T) -> retcd_bolt::Result<T> {
    let stored = tx.page(id)?;
    if PageIntegrity::of(tx, id, &stored) == PageIntegrity::Damaged {
        warning(format_args!("page {id} does not match its checksum, and is shown as it is"));
    }
    let bytes = stored.bytes().len() as u64;
    Ok(work(InspectedPage {
        id,
        bytes,
        overflow: bytes / u64::from(tx.page_size()) - 1,
        content: stored.content()?,
    }))
}

fn require_in_file(tx: &ReadTx, id: u64) -> Result {
    let count = tx.pages_present();
    if id >= count {
        return Err(
            Exit::Error.because(format_args!("there is no page {id}: the file has {count}, from 0 on"))
        );
    }
    Ok(())
}

/// Prints the line that separates two pages, except before the first and in JSON.
fn rule_unless(is_first: bool, out: &mut Output) -> Result {
    if is_first || out.is_json() { Ok(()) } else { out.line(RULE) }
}

impl InspectedPage<'_> {
    fn kind(&self) -> &'static str {
        match self.content {
            PageContent::Meta { .. } => "meta",
            PageContent::Branch(_) => "branch",
            PageContent::Leaf(_) => "leaf",
            PageContent::Freelist(_) => "freelist",
        }
    }

    fn items(&self) -> u64 {
        match &self.content {
            PageContent::Meta { .. } => 0,
            PageContent::Branch(children) => children.len() as u64,
            PageContent::Leaf(entries) => entries.len() as u64,
            PageContent::Freelist(ids) => ids.len() as u64,
        }
    }

    fn print(&self, values: Encoding, out: &mut Output) -> Result {
        if out.is_json() {
            return out.record(self.record(values));
        }
        let InspectedPage { id, bytes, overflow, .. } = self;
        let kind = self.kind();
        let items = self.items();
        out.line(format_args!("Page ID:    {id}\nPage Type:  {kind}\nTotal Size: {bytes} bytes"))?;
        out.line(format_args!("Overflow pages: {overflow}"))?;
        match &self.content {
            PageContent::Meta { version, page_size, flags, root, freelist, high_water, txid, checksum } => {
                let freelist = freelist.unwrap_or(u64::MAX);
                out.line(format_args!(
                    "Version:    {version}\nPage Size:  {page_size} bytes\nFlags:      {flags:08x}"
                ))?;
                out.line(format_args!("Root:       <pgid={root}>\nFreelist:   <pgid={freelist}>"))?;
                out.line(format_args!("HWM:        <pgid={high_water}>\nTxn ID:     {txid}"))?;
                out.line(format_args!("Checksum:   {checksum:016x}"))?;
            }
            PageContent::Freelist(ids) => {
                out.line(format_args!("Item Count: {items}\nOverflow: {overflow}\n"))?;
                for id in ids {
                    out.line(id)?;
                }
            }
            PageContent::Branch(children) => {
                out.line(format_args!("Item Count: {items}\n"))?;
                for (key, child) in children {
                    out.line(format_args!("{}: <pgid={child}>", quoted_or_hex(key)))?;
                }
            }
            PageContent::Leaf(entries) => {
                out.line(format_args!("Item Count: {items}\n"))?;
                for (entry, bucket) in entries {
                    let label = quoted_or_hex(entry.key) + ": ";
                    match bucket {
                        Some((root, sequence)) => {
                            out.line(format_args!("{label}<pgid={root},seq={sequence}>"))
                        }
                        None => values.print_after(&label, entry.value, out),
                    }?;
                }
            }
        }
        out.line("")
    }

    fn record(&self, values: Encoding) -> Record {
        let record =
            Record::default().with("id", self.id).with("type", self.kind()).with("overflow", self.overflow);
        let keyed = |key: &[u8]| Record::default().with("key", key);
        let items = match &self.content {
            &PageContent::Meta { page_size, root, freelist, high_water, txid, .. } => {
                let record =
                    record.with("page_size", page_size).with("root", root).with_some("freelist", freelist);
                return record.with("high_water", high_water).with("transaction", txid);
            }
            PageContent::Freelist(ids) => ids.iter().map(|&id| id.into()).collect(),
            PageContent::Branch(children) => {
                children.iter().map(|(key, child)| keyed(key).with("page", *child).into()).collect()
            }
            PageContent::Leaf(entries) => {
                Vec::from_iter(entries.iter().map(|(entry, bucket)| match *bucket {
                    Some((root, sequence)) => {
                        keyed(entry.key).with("root", root).with("sequence", sequence).into()
                    }
                    None => keyed(entry.key).with("value", values.json(entry.value)).into(),
                }))
            }
        };
        record.with("items", Value::List(items))
    }
}
