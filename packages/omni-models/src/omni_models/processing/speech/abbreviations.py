"""Tables of abbreviations. The splitter looks up whether a full stop belongs to one, and `english` how it is
said."""


def table(entries: str) -> dict[str, str]:
    """A table written as "key its value, key its value"."""
    return dict(entry.strip().split(" ", 1) for entry in entries.split(","))


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


TITLES = table("""
    Mr Mister, Mrs Missus, Ms Miz, Mx Mix, Messrs Messers, Mme Madame, Mlle Mademoiselle, Dr Doctor,
    Drs Doctors, Prof Professor, Capt Captain, Cpt Captain, Cmdr Commander, Cdr Commander, Col Colonel,
    Cpl Corporal, Gen General, Lt Lieutenant, Lieut Lieutenant, Maj Major, Pvt Private, Sgt Sergeant,
    Adm Admiral, Brig Brigadier, Det Detective, Insp Inspector, Supt Superintendent, Gov Governor,
    Pres President, Sen Senator, Rep Representative, Amb Ambassador, Atty Attorney, Hon Honorable, Rt Right,
    Rev Reverend, Fr Father, Msgr Monsignor, St Saint, Mt Mount, Ft Fort
""")
"""Titles, which stand before a name."""

CONNECTIVES = table("""
    e.g for example, i.e that is, cf compare, vs versus, viz namely, approx approximately, incl including,
    excl excluding, esp especially, a.k.a also known as, w.r.t with respect to, attn attention
""")
"""Abbreviations that never end a sentence."""

BEFORE_NUMBERS = table("""
    no number, nos numbers, nr number, p page, pp pages, pg page, fig figure, figs figures, vol volume,
    vols volumes, ch chapter, chap chapter, sec section, sect section, art article, para paragraph,
    eq equation, ex example, ed edition, rev revision, ver version, op opus, pt part, ep episode,
    ref reference, tel telephone, ext extension, apt apartment, ste suite, rm room, fl floor, rte route,
    est established, ca circa, c circa, min minimum, max maximum, inv invoice, wk week, tab table,
    exp expires, pop population, div division, ln line, lvl level, num number, pct percent, tot total
""")
"""Abbreviations only where a number follows, as many of them are words too."""

MONTHS = table("""
    Jan January, Feb February, Mar March, Apr April, May May, Jun June, Jul July, Aug August, Sep September,
    Sept September, Oct October, Nov November, Dec December
""")
WEEKDAYS = table("""
    Mon Monday, Tue Tuesday, Tues Tuesday, Wed Wednesday, Thu Thursday, Thur Thursday, Thurs Thursday,
    Fri Friday, Sat Saturday, Sun Sunday
""")
STREETS = table("""
    St Street, Dr Drive, Ave Avenue, Blvd Boulevard, Rd Road, Ln Lane, Ct Court, Pl Place, Sq Square,
    Hwy Highway, Pkwy Parkway, Ter Terrace, Cir Circle, Cres Crescent
""")
STATES = table("""
    Ala Alabama, Ariz Arizona, Ark Arkansas, Calif California, Colo Colorado, Conn Connecticut, Del Delaware,
    Fla Florida, Ga Georgia, Ill Illinois, Ind Indiana, Kan Kansas, Ky Kentucky, La Louisiana, Md Maryland,
    Mass Massachusetts, Mich Michigan, Minn Minnesota, Miss Mississippi, Mo Missouri, Mont Montana,
    Neb Nebraska, Nev Nevada, Okla Oklahoma, Ore Oregon, Pa Pennsylvania, Tenn Tennessee, Tex Texas,
    Va Virginia, Vt Vermont, Wash Washington, Wis Wisconsin, Wyo Wyoming
""")
"""US states, as newspapers write them."""

OTHERS = table("""
    etc et cetera, jr junior, sr senior, esq esquire, inc incorporated, ltd limited, corp corporation,
    co company, bros brothers, dept department, govt government, univ university, assn association,
    assoc associate, asst assistant, mgr manager, mgmt management, intl international, natl national,
    inst institute, bldg building, misc miscellaneous, avg average, qty quantity, amt amount, acct account,
    appt appointment, pkg package, mfg manufacturing, pmt payment, bal balance, ea each, yr year, yrs years,
    hr hour, hrs hours, mins minutes, wks weeks, mtg meeting, abbr abbreviation, orig originally,
    tbsp tablespoon, tsp teaspoon, hosp hospital, pls please, thx thanks
""")
"""Other abbreviations, in lower case. They may end a sentence, and then share its full stop."""

UNEXPANDED = words("""
    al oz lb lbs ft yd mi gal qt pt doz sq cu fl deg mo mos secs ibid seq resp eds ph.d
    adj adv anon appx attr cal cont contd dia diam dist elem encl eng freq illus
    lat lib med mil neg obj opp phys pos prev ret sci soc subj temp tbs trans transl
    bzw usw ggf evtl inkl vgl sog bspw str abs sra srta dra ud uds pág núm av avda ej sig dott ing avv
    ecc pag env chap тыс млн млрд руб коп ул стр др пр см им гг проф рис
""")
"""Abbreviations that this table does not expand: units, Latin, and the commonest of other languages."""
