"""Model-written sentences, each with the words that a person would say for it."""

_PAIRS = """
It costs $3.50.
it costs three dollars and fifty cents

The book came out in 1984.
the book came out in nineteen eighty four

The meeting is on 03/04/2025.
the meeting is on march fourth twenty twenty five

Please read Chapter IV.
please read chapter four

Call 555-123-4567.
call five five five one two three four five six seven

The bag weighs 5 kg.
the bag weighs five kilograms

Wait for 5-10 minutes.
wait for five to ten minutes

We know that 5 < 7.
we know that five less than seven

Capt. Brandt came on Nov. 3 to No. 7
captain brandt came on november third to number seven

Prices rose by 12.5% in the 1970s.
prices rose by twelve point five percent in the nineteen seventies

The train leaves at 6:45 on the 21st.
the train leaves at six forty five on the twenty first

Add 1 1/2 cups of water and 3/4 tsp. of salt.
add one and a half cups of water and three quarters of a teaspoon of salt

It holds 2**10 bytes.
it holds two to the power of ten bytes

>5 mg is too much.
greater than five milligrams is too much

Use the <tool_call> tag and carry on
use the tool call tag and carry on

Use <think>this</think> too.
use think this slash think too

Tickets are $1, $0.05 or $1,250.00.
tickets are one dollar five cents or one thousand two hundred fifty dollars

Revenue hit $81.8bn, up from $1.5 million.
revenue hit eighty one point eight billion dollars up from one point five million dollars

He found a $5 bill and £2.01.
he found a five dollar bill and two pounds and one penny

It is €1.234,56, or ¥500, or 20 €.
it is one thousand two hundred thirty four euros and fifty six cents or five hundred yen or twenty euros

Plans cost $5-$10/month.
plans cost five to ten dollars per month

They raised $5-10 million and lost -$3.
they raised five to ten million dollars and lost minus three dollars

We gave $5 to 10 people.
we gave five dollars to ten people

Pay USD 1,200 or 99p or 50¢.
pay one thousand two hundred u s dollars or ninety nine pence or fifty cents

It was signed on 4 July 1776.
it was signed on the fourth of july seventeen seventy six

The fair runs March 3-5, 2025.
the fair runs march third to fifth twenty twenty five

It is dated 2025-03-04 and due 4/15.
it is dated march fourth twenty twenty five and due april fifteenth

She left on 25/12/2001.
she left on the twenty fifth of december two thousand one

The war lasted from 1939-1945.
the war lasted from nineteen thirty nine to nineteen forty five

In her 30s she loved the '90s.
in her thirties she loved the nineties

Caesar died in 44 BC, long before 1905.
caesar died in forty four b c long before nineteen oh five

In 1984 about 1984 people read the 2024 results.
in nineteen eighty four about one thousand nine hundred eighty four people read the twenty twenty four results

We open 9am-5pm, Mon-Fri.
we open nine a m to five p m monday to friday

Come at 3:05 p.m. or at 9:00.
come at three oh five p m or at nine o'clock

The launch is at 14:00 UTC.
the launch is at fourteen hundred u t c

He ran it in 2:01:09.
he ran it in two hours one minute and nine seconds

The screen is 16:9, at 1920x1080.
the screen is sixteen to nine at nineteen twenty by ten eighty

Ring +44 20 7946 0958.
ring plus four four two zero seven nine four six zero nine five eight

Try (212) 555-0199 ext. 204.
try two one two five five five zero one nine nine extension two zero four

Your code is 482913.
your code is four eight two nine one three

Invoice #10234 is for agent 007.
invoice number one zero two three four is for agent zero zero seven

The town has 1,204,332 people.
the town has one million two hundred four thousand three hundred thirty two people

Update from v1.2.3 to Python 3.11.
update from version one point two point three to python three point eleven

The 1,000th visitor came 2nd.
the one thousandth visitor came second

About 2/3 of them gave it 4.5/5.
about two thirds of them gave it four point five out of five

We are open 24/7 and/or online.
we are open twenty four seven and or online

Preheat to 350°F (175 °C).
preheat to three hundred fifty degrees fahrenheit one hundred seventy five degrees celsius

Use ½ cup of oil and 1 lb. of beef in a 9x13 in. pan.
use half a cup of oil and one pound of beef in a nine by thirteen inch pan

It was -5°C, ~10 km away, at 60 km/h.
it was minus five degrees celsius about ten kilometers away at sixty kilometers per hour

Take 10 mg/kg/day if BP is 120/80 mmHg.
take ten milligrams per kilogram per day if bp is one hundred twenty over eighty millimeters of mercury

He is 6'2", says "6" and carries a 5 kg bag.
he is six feet two inches says six and carries a five kilogram bag

The flat has 900 sq ft, or 84 m².
the flat has nine hundred square feet or eighty four square meters

Only 3 in 10 have 1.5GB at 100 Mbps.
only three in ten have one point five gigabytes at one hundred megabits per second

So 3 × 4 = 12, 10 - 5 = 5 and 2*3*4 ≥ 20.
so three times four equals twelve ten minus five equals five and two times three times four
greater than or equal to twenty

Then x² is 6.02e-23 ± 5%.
then x squared is six point zero two times ten to the power of minus twenty three plus or minus five percent

Arsenal won 3-1 in the 89th minute.
arsenal won three to one in the eighty ninth minute

Henry VIII never saw World War II.
henry the eighth never saw world war two

The part I like is Part I, about an IV drip.
the part i like is part one about an i v drip

Dr. Lee lives at 221B Baker St. near St. Paul's.
doctor lee lives at two twenty one b baker street near saint paul's

Write to 1600 N. Oak Ave., Apt. 4, Austin, TX 78701.
write to sixteen hundred north oak avenue apartment four austin texas seven eight seven zero one

Mail ann.lee42@example.com or see https://www.example.org/a_b.
mail ann dot lee forty two at example dot com or see w w w dot example dot org slash a underscore b

Edit config.yaml on 10.0.0.1.
edit config dot yaml on ten dot zero dot zero dot one

Mr. and Mrs. Jones met Prof. Li Jr. at Acme Corp. in the U.S.
mister and missus jones met professor li junior at acme corporation in the u s

Bring approx. 7 things, e.g. pens, ink, etc.
bring approximately seven things for example pens ink et cetera

See Fig. 3 in vol. 2, pp. 10-15.
see figure three in volume two pages ten to fifteen

It is R&D vs. sales, w/ C++ and C#.
it is r and d versus sales with c plus plus and c sharp

Room 101 has vitamin B12 for COVID-19.
room one oh one has vitamin b twelve for covid nineteen

Great job 🎉👍🏽 team 👨‍👩‍👧 🇺🇸 ❤️ :)
great job team

%
percent

<
less than
"""
PAIRS = [(written, " ".join(said)) for written, *said in map(str.splitlines, _PAIRS.strip().split("\n\n"))]
